"""Top-p sampling whose randomness belongs to the trace, so that batching cannot change it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sare_utils.errors import SareError

_BLOCK = 256


class Sampler(NamedTuple):
    temperature: float
    top_p: float

    def __call__(self, logits: Tensor, streams: np.ndarray, positions: np.ndarray) -> Tensor:
        """A token for each row of `logits`, decided by that row's stream and position.

        There is no sort. A draw stands if the likelier tokens hold less than top_p. If they hold
        more, the nucleus is among them, so the next draw is from them alone.
        """
        if self.temperature == 0:
            best, tokens = logits.max(-1)
            _require_finite(best)
            return tokens
        weights = torch.softmax(logits.float() / self.temperature, dim=-1)
        _require_finite(weights[:, 0])
        tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
        rows, draw = np.arange(len(logits)), 0
        while len(rows):
            drawn = _draw(weights, uniforms(streams[rows], positions[rows], draw))
            tokens[rows] = drawn
            likelier = (weights - weights.gather(1, drawn[:, None])).sign_().relu_().mul_(weights)
            (rejected,) = np.nonzero((likelier.sum(-1) >= self.top_p).cpu().numpy())
            weights, rows, draw = likelier[rejected], rows[rejected], draw + 1
        return tokens


def uniforms(streams: np.ndarray, positions: np.ndarray, draw: int) -> np.ndarray:
    """Two numbers in (0, 1] for each row: SplitMix64 (Steele et al., 2014), read at a given index."""
    index = (positions.astype(np.uint64)[:, None] << 20) + np.array([2 * draw, 2 * draw + 1], np.uint64)
    bits = streams[:, None] + index * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return (((bits ^ (bits >> 31)) >> 40) + 1).astype(np.float32) / 2**24


def _draw(weights: Tensor, chances: np.ndarray) -> Tensor:
    """Pick a block of the vocabulary, then a token in it: a cumulative sum over all would be slow."""
    if spare := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    first, second = torch.from_numpy(chances).to(weights.device).unbind(1)
    block = _inverse_cdf(blocks.sum(-1), first)
    inside = blocks[torch.arange(len(block), device=block.device), block]
    return block * _BLOCK + _inverse_cdf(inside, second)


def _inverse_cdf(weights: Tensor, chance: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1)
    return (cumulative < chance[:, None] * cumulative[:, -1:]).sum(-1)


def _require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise SareError("The model's logits are not finite. Use dtype bfloat16 or float32.")
