"""Share out the KV cache's cells: a slot for each sequence, which grows with it."""

import numpy as np

from sare_utils.model.engine.kv_cache import KVCache
from sare_utils.model.engine.sequences import Sequences

HEADROOM = 64  # cells to grow into, at the least, so that slots seldom move


class Slots:
    def __init__(self, cache: KVCache, sequences: Sequences, expected_tokens: int) -> None:
        self.cache, self.sequences = cache, sequences
        self.fair_share = cache.cells // len(sequences.first)
        self.n_finished, self.finished_tokens = 1, expected_tokens

    def note_finished(self, n_tokens: int) -> None:
        self.n_finished += 1
        self.finished_tokens += n_tokens

    def admit(self, waiting: np.ndarray) -> None:
        """Give slots to the first of these rows, as far as all should fit once grown to a usual length."""
        table = self.sequences
        running = table.running
        rows = np.concatenate([running, waiting])
        written = table.length[rows] - table.n_prompt[rows]
        usual = max(self.finished_tokens // self.n_finished, written.sum() // max(1, len(running)))
        grown = np.maximum(self._wanted(rows), np.minimum(table.n_prompt[rows] + usual, table.most[rows]))
        admitted = waiting[grown.cumsum()[len(running) :] <= self.cache.cells]

        by_place = running[np.argsort(table.first[running])]
        starts = np.append(self.cache.prefix, table.first[by_place] + table.capacity[by_place])
        ends = np.append(table.first[by_place], self.cache.prefix + self.cache.cells)
        for row, size in zip(admitted, self._wanted(admitted), strict=True):
            gap = np.argmax(ends - starts >= size)
            if ends[gap] - starts[gap] < size:
                self._repack(np.concatenate([running, admitted]))
                return
            table.first[row], table.capacity[row] = starts[gap], size
            starts[gap] += size

    def grow(self) -> np.ndarray:
        """Make room for every row's next token. Gives the rows, the youngest, that must wait for that."""
        table = self.sequences
        running = table.running
        if (table.length[running] <= table.capacity[running]).all():
            return running[:0]
        fits = self._wanted(running).cumsum() <= self.cache.cells
        evicted = running[~fits]
        table.capacity[evicted] = table.cached[evicted] = 0
        self._repack(running[fits])
        return evicted

    def _wanted(self, rows: np.ndarray) -> np.ndarray:
        length = self.sequences.length[rows]
        with_headroom = np.maximum(length + np.maximum(HEADROOM, length // 8), self.fair_share)
        return np.minimum(with_headroom, self.sequences.most[rows])

    def _repack(self, rows: np.ndarray) -> None:
        """Lay the slots end to end in their present order, each with fresh headroom."""
        table = self.sequences
        rows = rows[np.argsort(table.first[rows], kind="stable")]
        sizes = self._wanted(rows)
        firsts = self.cache.prefix + sizes.cumsum() - sizes
        moves = np.stack([table.first[rows], firsts, table.cached[rows]], axis=1)
        # In this order, no slot lands on one that has yet to move.
        down, up = moves[firsts < table.first[rows]], moves[firsts > table.first[rows]]
        for source, target, count in [*down.tolist(), *up[::-1].tolist()]:
            self.cache.copy(source, target, count)
        table.first[rows], table.capacity[rows] = firsts, sizes
