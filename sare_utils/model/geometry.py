"""CKA between layers (the paper's Eq. 2-3) and the spectra of Appendix A.1."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sare_utils.errors import SareError

PROJECTED, EIGENVALUES = 128, 64
_CELLS = 2**25  # numbers in one batch of layers, which bounds the memory of a very long step


def cka(x: Any, y: Any, debiased: bool = False) -> float:
    """Linear CKA of two representations of the same tokens, which are the rows. NumPy or torch.

    It is 1 where they differ only by rotation and scale, and 0 where they share nothing. The debiased
    estimate can be negative. Where CKA is undefined, this raises instead of giving NaN.
    """
    pair = [torch.as_tensor(m if isinstance(m, Tensor) else np.array(m, float)) for m in (x, y)]
    pair = [m.detach().cpu().double() for m in pair]
    pair = [m[:, None] if m.ndim == 1 else m for m in pair]
    if any(m.ndim != 2 for m in pair) or len(pair[0]) != len(pair[1]):
        raise SareError(f"CKA needs two matrices with the same rows, not {[tuple(m.shape) for m in pair]}.")
    tokens, least = len(pair[0]), 4 if debiased else 2
    if tokens < least:
        raise SareError(f"CKA is undefined for {tokens} token(s): it needs {least}.")
    grams = torch.cat([_centred_grams(m[None] / m.abs().max()) for m in pair])
    value = cka_from_moments(_moments(grams)[None], torch.tensor([tokens]))[debiased].item()
    if np.isnan(value):
        raise SareError("CKA is undefined here: a matrix has constant rows, or values that are not finite.")
    return value


def layer_moments(states: Tensor, layers: Tensor) -> Tensor:
    """All that CKA needs of one step's (tokens, layers, d) states, for each neighbouring pair of `layers`."""
    tokens, _, width = states.shape
    group = max(1, _CELLS // (tokens * max(tokens, width)))
    by_layer = states.transpose(0, 1)
    parts = [layers[start : start + group + 1] for start in range(0, len(layers) - 1, group)]
    return torch.cat([_moments(_centred_grams(by_layer.index_select(0, part).float())) for part in parts])


def _centred_grams(states: Tensor) -> Tensor:
    """Overwrites `states`. Centring after the product would lose a small spread under a large mean."""
    states -= states[:, :1].clone()  # so constant rows give exactly 0
    states -= states.mean(1, keepdim=True)
    return (states @ states.mT).double()  # (layers, tokens, tokens)


def _moments(grams: Tensor) -> Tensor:
    """(pairs, 3, 3): for (K, L), (K, K) and (L, L), products of the matrices, diagonals and traces."""
    diagonals = grams.diagonal(dim1=1, dim2=2)
    views = (grams.flatten(1), diagonals, diagonals.sum(1, keepdim=True))
    across = torch.stack([(view[:-1] * view[1:]).sum(1) for view in views], dim=1)
    within = torch.stack([view.square().sum(1) for view in views], dim=1)
    return torch.stack([across, within[:-1], within[1:]], dim=1)


def cka_from_moments(moments: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Plain and debiased CKA, (steps, pairs) each, of (steps, pairs, 3, 3) moments. NaN where undefined."""
    n = tokens.double()[:, None, None]
    plain, diagonals, traces = moments.unbind(-1)
    # The unbiased HSIC of Song et al. (2012), for Gram matrices whose rows sum to zero.
    unbiased = plain - diagonals * n / (n - 2) + traces / ((n - 1) * (n - 2))
    unbiased = unbiased.masked_fill(n < 4, torch.nan)

    def normalised(hsic: Tensor) -> Tensor:
        return (hsic[..., 0] / (hsic[..., 1].sqrt() * hsic[..., 2].sqrt())).clamp(-1, 1)

    return normalised(plain), normalised(unbiased)


@cache
def projection(width: int) -> np.ndarray:
    """The fixed Gaussian (width, 128) projection. NumPy promises that this stream never changes."""
    return np.random.RandomState(0).standard_normal((width, PROJECTED)) / np.sqrt(PROJECTED)


def spectra(cumulative: Tensor) -> Tensor:
    """The 64 largest eigenvalues of each (128, 128) matrix, in falling order."""
    return torch.linalg.eigvalsh(cumulative).flip(-1)[..., :EIGENVALUES].clamp(min=0)


def chain_of_embedding(means: Tensor) -> tuple[Tensor, Tensor]:
    """CoE-R and CoE-C (Wang et al., 2025) of (..., L + 1, d) mean states. Higher means right."""

    def moves(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return (b - a).norm(dim=-1), torch.cosine_similarity(a, b, dim=-1).clamp(-1, 1).arccos()

    lengths, angles = moves(means[..., :-1, :], means[..., 1:, :])
    whole_length, whole_angle = moves(means[..., :1, :], means[..., -1:, :])
    lengths, angles = lengths / whole_length, angles / whole_angle
    real, imaginary = (lengths * angles.cos()).mean(-1), (lengths * angles.sin()).mean(-1)
    return lengths.mean(-1) - angles.mean(-1), torch.hypot(real, imaginary)
