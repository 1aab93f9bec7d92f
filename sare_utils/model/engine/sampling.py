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
        # Each position has 2^32 numbers of its stream, and each draw there 2^16.
        plan = np.stack([np.arange(len(logits)), streams.astype(np.int64), positions.astype(np.int64) << 32])
        rows, seeds, start = torch.from_numpy(plan).to(logits.device)
        while len(rows):
            tokens[rows] = drawn = _draw(weights, seeds, start)
            likelier = (weights - weights.gather(1, drawn[:, None])).sign_().relu_().mul_(weights)
            rejected = (likelier.sum(-1) >= self.top_p).nonzero()[:, 0]
            weights, rows, seeds, start = (
                likelier[rejected],
                rows[rejected],
                seeds[rejected],
                start[rejected] + 2**16,
            )
        return tokens


def splitmix(seeds: Tensor, index: Tensor) -> Tensor:
    """SplitMix64's output at any index, so no generator has to be carried along. int64 wraps around."""
    bits = seeds + index * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & (2 ** (64 - places) - 1)


def _draw(weights: Tensor, seeds: Tensor, start: Tensor) -> Tensor:
    """A race of exponential clocks among blocks of the vocabulary, then one inside the winning block.

    Rounding changes a race's winner far less often than it moves a point on a cumulative sum.
    """
    if spare := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    bits = splitmix(seeds[:, None], start[:, None] + torch.arange(sum(blocks.shape[1:]), device=seeds.device))
    clocks = -((_shifted(bits, 41) + 0.5) / 2**23).log()
    block = (blocks.sum(-1) / clocks[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(block), device=block.device), block]
    return block * _BLOCK + (inside / clocks[:, :_BLOCK]).argmax(-1)


def _require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise SareError("The model's logits are not finite. Use dtype bfloat16 or float32.")
