"""Attention over the KV cache on a GPU, and CUDA graphs that replay a whole pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sare_utils.model.engine import flash_attention
from sare_utils.model.engine.flash_attention import Ragged
from sare_utils.model.engine.layout import Layout

GRAPH_TOKENS = 2048  # above this, a pass hides the cost of launching its kernels


def pack(layout: Layout, size: int | None = None, spare_cell: int = 0) -> Tensor:
    """The layout as one table of integers, for one copy to the device.

    With `size`, the table has a fixed shape, as a graph needs: every token is a sequence of its own,
    and padding tokens write to `spare_cell`.
    """
    tokens = len(layout.ids)
    counts = layout.counts if size is None else np.ones(tokens, np.int64)
    size = size or tokens
    ends = counts.cumsum()
    lasts = ends - 1
    table = np.zeros((8, size + 2), np.int32)
    ids, positions, cells, shares, query_starts, key_starts, key_counts, prefix_bounds = table
    cells[:], key_starts[:], key_counts[:] = spare_cell, spare_cell, 1
    query_starts[:] = np.arange(size + 2)
    ids[:tokens], positions[:tokens] = layout.ids, layout.positions
    cells[:tokens], shares[:tokens] = layout.cells, layout.shares
    query_starts[1 : len(counts) + 1] = ends
    key_starts[: len(counts)] = layout.firsts[lasts]
    key_counts[: len(counts)] = layout.cells[lasts] - layout.firsts[lasts] + 1
    prefix_bounds[:3] = size, 0, layout.prefix
    return torch.from_numpy(table)


class GpuAttention:
    """One pass's attention, read from a table of `pack`. It never waits for the device."""

    def __init__(
        self, keys: Tensor, values: Tensor, table: Tensor, counts: np.ndarray, prefix: int, longest: int
    ) -> None:
        self.keys, self.values, self.prefix, self.longest = keys, values, prefix, longest
        self.ids, self.positions, self.cells, shares = table[:4, :-2].long()
        self.unshared = shares == 0
        query_starts, key_starts, key_counts, bounds = table[4:]
        n, most = len(counts), int(counts.max())
        self.own = Ragged(query_starts[: n + 1], key_starts[: n + 1], key_counts[:n], most, longest, True)
        # All queries form one sequence against the prefix, which is then read once.
        self.shared = Ragged(bounds[:2].flip(0), bounds[1:3], bounds[2:3], len(self.ids), prefix, False)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self.keys[layer].index_copy_(1, self.cells, key[0])
        self.values[layer].index_copy_(1, self.cells, value[0])
        query = query[0].transpose(0, 1).contiguous()
        inputs = query, self.keys[layer].transpose(0, 1), self.values[layer].transpose(0, 1)
        own, own_mass = flash_attention.attend(
            *inputs, self.own, scale, window if window and window < self.longest else None
        )
        if not self.prefix:
            return own[None]
        seen, seen_mass = flash_attention.attend(*inputs, self.shared, scale, None)
        prefix_share = torch.sigmoid(seen_mass - own_mass).masked_fill_(self.unshared, 0).T[..., None]
        return torch.lerp(own, seen, prefix_share.to(own.dtype))[None]


def graph_size(tokens: int) -> int:
    """Round up to one of few sizes: a power of two up to 64, then a multiple of 64, then of 256."""
    step = 256 if tokens > 512 else min(64, max(8, 1 << (tokens - 1).bit_length()))
    return -(-tokens // step) * step


class Graphs:
    """Records a pass once for each size of table, and replays it from then on."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorded: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        self.memory: Any = None
        self.stream: Any = None

    def run(self, forward: Callable[[Tensor], Tensor], table: Tensor) -> Tensor:
        size = table.shape[1]
        if size not in self.recorded:
            fixed = table.to(self.device, copy=True)
            self.recorded[size] = fixed, self.record(lambda: forward(fixed))
        fixed, replay = self.recorded[size]
        fixed.copy_(table)
        return replay()

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, is_first = torch.cuda.CUDAGraph(), self.stream is None
        self.stream = self.stream or torch.cuda.Stream(self.device)
        torch.cuda.synchronize(self.device)
        # `torch.cuda.graph` would also empty the allocator's cache, each time.
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            if is_first:
                forward()  # libraries set themselves up on first use, which cannot be recorded
            graph.capture_begin(pool=self.memory)
            try:
                output = forward()
            finally:
                graph.capture_end()
        torch.cuda.synchronize(self.device)
        self.memory = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
