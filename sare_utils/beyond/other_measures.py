"""Other measures of a step's hidden states: the paper's rejected measures, and formulas near its own.

`layers` is one step's hidden states, as a float64 tensor of (L, tokens, d). `outputs` is the same with the
last layer taken before the final norm, in the model's own precision, as the logit lens needs.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from sklearn.cluster import KMeans
from torch import Tensor

from sare_utils.analysis.options import Analysis
from sare_utils.analysis.states import papers_clusterer
from sare_utils.beyond.deep_thinking import jensen_shannon
from sare_utils.columns import Row
from sare_utils.model import geometry

Lens = Callable[[Tensor], Tensor]  # (rows, d) outputs of a block, to their logits
LENS_TOKENS = 8  # of a step. The logits of every layer cost several times what reading the token does.
_LENS_ROWS = 384


def gram_measures(layers: Tensor) -> Row:
    """Each is a sum of L - 1 terms, like energy."""

    def distance(a: Tensor, b: Tensor) -> float:
        """One minus the cosine, summed over the layers. For two centred Gram matrices, that is Eq. 2."""
        a, b = a.flatten(1), b.flatten(1)
        return float((1 - (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))).sum())

    centred = layers - layers.mean(1, keepdim=True)
    grams, uncentred = centred @ centred.mT, layers @ layers.mT
    eigenvalues = torch.linalg.eigvalsh(grams)
    return {
        "eigenvalues": distance(eigenvalues[:-1], eigenvalues[1:]),
        "uncentred": distance(uncentred[:-1], uncentred[1:]),
        "from_first_layer": distance(grams[:1], grams[1:]),
        "from_last_layer": distance(grams[:-1], grams[-1:]),
        "token_cosine": float((1 - torch.cosine_similarity(layers[:-1], layers[1:], dim=-1)).mean(1).sum()),
    }


def token_jsd(lens: Lens, outputs: Tensor) -> float:
    """The divergence between adjacent layers' predictions, summed over depth: a mean over a few tokens."""
    depth, count, _ = outputs.shape
    sample = outputs[:, torch.linspace(0, count - 1, min(count, LENS_TOKENS)).round().long()]
    # One product for all layers reads the output layer's weights once.
    logits = lens(sample.flatten(0, 1)).unflatten(0, (depth, -1))
    chances = (layer.float().softmax(-1) for layer in logits)
    return float(sum(jensen_shannon(below, above).mean() for below, above in pairwise(chances)))


def exit_layers(lens: Lens, outputs: Tensor) -> np.ndarray:
    """For each token, the first layer from which the likeliest next token no longer changes.

    Most tokens settle late, so the search goes downwards, and drops each token at its first change.
    """
    depth, count, _ = outputs.shape
    found = torch.ones(count, dtype=torch.int16, device=outputs.device)
    for tokens in torch.arange(count, device=outputs.device).split(_LENS_ROWS):
        final = lens(outputs[-1, tokens]).argmax(-1)
        for layer in range(depth - 1, 0, -1):
            if len(tokens):
                same = lens(outputs[layer - 1, tokens]).argmax(-1) == final
                found[tokens[~same]] = layer + 1
                tokens, final = tokens[same], final[same]
    return found.cpu().numpy()


def layer_spectra(steps: Sequence[Tensor]) -> np.ndarray:
    """Appendix A.1 at every layer, for the `layers` of each of a trace's steps: (steps, L, 64)."""
    projection = torch.from_numpy(geometry.projection(steps[0].shape[2]))
    cumulative, spectra = torch.zeros(()), []
    for layers in steps:
        projected = layers.cpu().double() @ projection
        cumulative = cumulative + projected.mT @ projected
        spectra.append(geometry.spectra(cumulative).numpy())
    return np.stack(spectra)


def cluster_jsd(spectra: np.ndarray) -> dict[str, np.ndarray]:
    """From (steps, L, 64) spectra, each step's divergence between adjacent layers' soft clusters, summed.

    Each layer is clustered on its own. `cluster_jsd` takes the clusters' numbers as they come, and
    `cluster_jsd_matched` first pairs up the clusters that share most steps, by the Hungarian method.
    """
    k = min(Analysis.K, max(1, len(spectra) // 2))
    memberships = [_soft_clusters(papers_clusterer(k), layer) for layer in spectra.swapaxes(0, 1)]
    plain, matched = np.zeros((2, len(spectra)))
    for below, above in pairwise(map(torch.from_numpy, memberships)):
        _, partners = linear_sum_assignment((below.T @ above).numpy(), maximize=True)
        plain += jensen_shannon(below, above).numpy()
        matched += jensen_shannon(below, above[:, partners]).numpy()
    return {"cluster_jsd": plain, "cluster_jsd_matched": matched}


def _soft_clusters(clusterer: KMeans, spectra: np.ndarray) -> np.ndarray:
    """Gaussian weights, whose variance is a step's mean squared distance from its own centre."""
    squared = clusterer.fit_transform(spectra) ** 2
    return softmax(-squared / (2 * max(squared.min(1).mean(), 1e-12)), axis=1)
