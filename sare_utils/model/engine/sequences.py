"""The sequences being decoded, as arrays with a row each, so that a pass costs no Python for each one."""

import numpy as np
from torch import Tensor

from sare_utils.model.confidence import SIGNALS
from sare_utils.model.engine.drafts import Drafter
from sare_utils.model.engine.jobs import Request
from sare_utils.model.engine.kv_cache import Sharing
from sare_utils.model.engine.layout import ranges


class Sequences:
    """A row's `tokens` are its own part of the prompt, and then the response so far."""

    def __init__(self, n_rows: int, sharing: Sharing, longest_response: int) -> None:
        self.sharing = sharing
        self.free_rows = list(range(n_rows))[::-1]
        self.requests: dict[int, Request] = {}  # by row, the oldest first
        self.drafters: dict[int, Drafter] = {}
        self.tokens = np.empty((n_rows, max(sharing.sizes) + 1), np.int64)
        self.confidence = np.empty((n_rows, longest_response + 1, len(SIGNALS)), np.float32)
        self.n_prompt, self.length, self.most = np.zeros((3, n_rows), np.int64)
        # The row's slot of the KV cache. A row that waits for one has no capacity.
        self.first, self.capacity, self.cached = np.zeros((3, n_rows), np.int64)
        self.shares, self.stream = np.zeros(n_rows, bool), np.zeros(n_rows, np.uint64)

    def add(self, request: Request) -> int:
        row, own = self.free_rows.pop(), self.sharing.own_prompt(request)
        self.requests[row], self.drafters[row] = request, Drafter()
        self.tokens[row, : len(own)] = own
        self.n_prompt[row] = self.length[row] = len(own)
        self.most[row], self.capacity[row], self.cached[row] = len(own) + request.limit, 0, 0
        self.shares[row], self.stream[row] = self.sharing.shares(request), request.stream
        return row

    def remove(self, row: int) -> None:
        del self.requests[row], self.drafters[row]
        self.free_rows.append(row)

    @property
    def rows(self) -> np.ndarray:
        return np.fromiter(self.requests, np.int64, len(self.requests))

    @property
    def running(self) -> np.ndarray:
        """The rows that have a slot."""
        rows = self.rows
        return rows[self.capacity[rows] > 0]

    def response(self, row: int) -> list[int]:
        return self.tokens[row, self.n_prompt[row] : self.length[row]].tolist()

    def draft(self, row: int, most: int) -> int:
        """Put guessed tokens after the row's last, and count them."""
        length = self.length[row]
        most = min(most, self.most[row] - length, self.capacity[row] - length)
        guessed = self.drafters[row].guess(self.tokens[row, :length], most)
        self.tokens[row, length : length + len(guessed)] = guessed
        return len(guessed)

    def accept(
        self, rows: np.ndarray, draws: np.ndarray, drawn: np.ndarray, stop_ids: np.ndarray
    ) -> np.ndarray:
        """Take each row's `draws` tokens as far as its guesses were right. Gives the finished rows."""
        row_of, places = np.repeat(rows, draws), ranges(self.length[rows], draws)
        # The last token allowed goes through the model too, for its states, and so makes one more draw.
        ends = np.isin(drawn, stop_ids) | (places == self.most[row_of])
        breaks = ends | (drawn != self.tokens[row_of, places])
        breaks_before = breaks.cumsum() - breaks
        is_reached = breaks_before == np.repeat(breaks_before[draws.cumsum() - draws], draws)
        taken = is_reached & ~ends
        self.tokens[row_of[taken], places[taken]] = drawn[taken]
        np.add.at(self.length, row_of[taken], 1)
        self.cached[rows] = self.length[rows] - 1
        return row_of[is_reached & ends]


class HeldStates:
    """The hidden states of response tokens that are not measured yet, in one pool for all rows."""

    def __init__(self, pool: Tensor, n_rows: int, longest_response: int) -> None:
        self.pool, self.spare = pool, len(pool) - 1  # what nobody wants goes to the spare place
        self.free, self.n_free = np.arange(self.spare)[::-1].copy(), self.spare
        self.place = np.empty((n_rows, longest_response), np.int64)
        # A row holds the states of its response's tokens from `start` to `end`.
        self.start, self.end, self.offered_at = np.zeros((3, n_rows), np.int64)
        self.is_wanted = np.zeros(n_rows, bool)

    def begin(self, row: int, is_wanted: bool) -> None:
        self.start[row] = self.end[row] = self.offered_at[row] = 0
        self.is_wanted[row] = is_wanted

    def count_new(self, rows: np.ndarray, positions: np.ndarray) -> int:
        return int((self.is_wanted[rows] & (positions >= self.end[rows])).sum())

    def assign(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The place of each token of a pass. Positions count from the response's start."""
        is_held = self.is_wanted[rows] & (positions >= self.start[rows])
        is_new = is_held & (positions >= self.end[rows])
        left = self.n_free - int(is_new.sum())
        self.place[rows[is_new], positions[is_new]], self.n_free = self.free[left : self.n_free], left
        np.add.at(self.end, rows[is_new], 1)
        return np.where(is_held, self.place[rows, positions.clip(0)], self.spare)

    def take(self, row: int, end: int) -> Tensor:
        """A copy of the row's states up to position `end`, which leave the pool."""
        places = self.place[row, self.start[row] : end]
        states = self.pool[places]
        self._free(places)
        self.start[row] = end
        return states

    def clear(self, row: int) -> None:
        """Free what the row holds. If it runs again, it holds the same positions again."""
        self._free(self.place[row, self.start[row] : self.end[row]])
        self.end[row] = self.start[row]

    def _free(self, places: np.ndarray) -> None:
        self.free[self.n_free : self.n_free + len(places)] = places
        self.n_free += len(places)
