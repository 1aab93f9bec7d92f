"""CKA between layers (the paper's Eq. 2-3) and the spectra of Appendix A.1."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sare_utils.errors import SareError

PROJECTED, EIGENVALUES = 128, 64


class Moments(NamedTuple):
    """All that CKA needs of some steps, for each pair of adjacent layers. K and L are their centred Grams."""

    totals: Tensor  # (steps, pairs, 3, 3): for KL, KK and LL, products of the matrices, diagonals and traces
    token_terms: Tensor  # (steps, pairs, tokens): each token's part of 1 - CKA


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
    width, sizes = max(m.shape[1] for m in pair), torch.tensor([tokens])
    layers = [torch.nn.functional.pad(m / m.abs().max(), (0, width - m.shape[1])) for m in pair]
    value = cka_from_moments(moments(torch.stack(layers)[None], sizes).totals, sizes)[debiased].item()
    if np.isnan(value):
        raise SareError("CKA is undefined here: a matrix has constant rows, or values that are not finite.")
    return value


def moments(states: Tensor, sizes: Tensor) -> Moments:
    """Of (steps, layers, tokens, d) states, which are overwritten. Past its size, a step repeats token 0."""
    centred = _centre(states, sizes)
    is_long = states.shape[2] > states.shape[3]
    across, within, diagonals = _rows_from_covariances(centred) if is_long else _rows_from_grams(centred)
    traces = diagonals.sum(-1, keepdim=True)
    products = [across, diagonals[:, :-1] * diagonals[:, 1:], traces[:, :-1] * traces[:, 1:]]
    between = torch.stack([each.sum(-1) for each in products], dim=-1)
    own = torch.stack([each.sum(-1) for each in (within, diagonals.square(), traces.square())], dim=-1)
    # With A and B the Grams scaled to norm 1, 1 - CKA is half the sum of (A - B)^2. A token has its row.
    squared_norms = own[..., :1]
    squares = within / squared_norms
    overlap = across / (squared_norms[:, :-1].sqrt() * squared_norms[:, 1:].sqrt())
    token_terms = (squares[:, :-1] + squares[:, 1:]) / 2 - overlap
    return Moments(torch.stack([between, own[:, :-1], own[:, 1:]], dim=2), token_terms)


def _centre(states: Tensor, sizes: Tensor) -> Tensor:
    """Padding becomes 0. Centring after the product would lose a small spread under a large mean."""
    states -= states[:, :, :1].clone()  # so constant rows give exactly 0
    mean = states.sum(2, keepdim=True) / sizes[:, None, None, None]
    is_real = torch.arange(states.shape[2], device=states.device) < sizes[:, None]
    return states.addcmul_(is_real[:, None, :, None].to(states.dtype), mean, value=-1)


def _rows_from_grams(centred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its row of K times that of L, its row of K times itself, and its diagonal entry."""
    grams = (centred @ centred.mT).double()  # (steps, layers, tokens, tokens)
    return (grams[:, :-1] * grams[:, 1:]).sum(-1), grams.square().sum(-1), grams.diagonal(dim1=2, dim2=3)


def _rows_from_covariances(centred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same from (d, d) matrices, which are the smaller ones for a step longer than the model is wide."""

    def rows(x: Tensor, y: Tensor) -> Tensor:
        return ((x @ (x.mT @ y)) * y).sum(-1)

    centred = centred.double()
    return rows(centred[:, :-1], centred[:, 1:]), rows(centred, centred), centred.square().sum(-1)


def norm_ratios(norms: Tensor, sizes: Tensor) -> Tensor:
    """Each token's norm over its step's median norm in that layer. `norms` is (steps, layers, tokens)."""
    is_padding = torch.arange(norms.shape[2], device=norms.device) >= sizes[:, None, None]
    middle = torch.stack([(sizes - 1) // 2, sizes // 2], dim=1)[:, None].expand(-1, norms.shape[1], -1)
    medians = norms.masked_fill(is_padding, torch.inf).sort().values.gather(2, middle).mean(2, keepdim=True)
    return norms / medians


def cka_from_moments(totals: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Plain and debiased CKA, (steps, pairs) each, of (steps, pairs, 3, 3) totals. NaN where undefined."""
    n = tokens.double()[:, None, None]
    plain, diagonals, traces = totals.unbind(-1)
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
    is_finite = cumulative.isfinite().all(-1).all(-1, keepdim=True)
    eigenvalues = torch.linalg.eigvalsh(cumulative.nan_to_num(0, 0, 0))
    return eigenvalues.flip(-1)[..., :EIGENVALUES].clamp(min=0).where(is_finite, torch.nan)


def chain_of_embedding(means: Tensor) -> tuple[Tensor, Tensor]:
    """CoE-R and CoE-C (Wang et al., 2025) of (..., L + 1, d) mean states. Higher means right."""

    def moves(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return (b - a).norm(dim=-1), torch.cosine_similarity(a, b, dim=-1).clamp(-1, 1).arccos()

    lengths, angles = moves(means[..., :-1, :], means[..., 1:, :])
    whole_length, whole_angle = moves(means[..., :1, :], means[..., -1:, :])
    lengths, angles = lengths / whole_length, angles / whole_angle
    real, imaginary = (lengths * angles.cos()).mean(-1), (lengths * angles.sin()).mean(-1)
    return lengths.mean(-1) - angles.mean(-1), torch.hypot(real, imaginary)
