"""Where a pass's tokens sit in the KV cache.

The cache is one line of cells, a token each. The shared prefix fills the first cells, and every live
sequence owns a slot of consecutive cells after it. A pass is a flat list of tokens from any slots.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np


class Chunk(NamedTuple):
    """Tokens that continue one slot."""

    first: int  # the slot's first cell
    cached: int  # cells of the slot that are filled already
    shares: bool  # whether the shared prefix comes before the slot
    tokens: list[int]


class Layout(NamedTuple):
    prefix: int  # cells of shared prefix
    counts: np.ndarray  # tokens in each chunk; the arrays below have a value for each token
    ids: np.ndarray
    positions: np.ndarray
    cells: np.ndarray  # where its key and value go
    firsts: np.ndarray  # it attends to the cells from here to its own
    shares: np.ndarray  # and to the prefix, if this is set


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` numbers from each `starts[i]` on, joined."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def lay_out_arrays(
    prefix: int,
    first: np.ndarray,
    cached: np.ndarray,
    shares: np.ndarray,
    counts: np.ndarray,
    ids: np.ndarray,
) -> Layout:
    """From the fields of `Chunk` as arrays, with the tokens as their `counts` and their joined `ids`."""
    in_slot = ranges(cached, counts)
    firsts, sharing = np.repeat(first, counts), np.repeat(shares, counts) & (prefix > 0)
    return Layout(prefix, counts, ids, in_slot + prefix * sharing, firsts + in_slot, firsts, sharing)


def lay_out(chunks: Sequence[Chunk], prefix: int) -> Layout:
    first, cached, shares, tokens = zip(*chunks, strict=True)
    counts, ids = np.array([len(part) for part in tokens]), np.fromiter(chain.from_iterable(tokens), np.int64)
    return lay_out_arrays(prefix, np.array(first), np.array(cached), np.array(shares), counts, ids)
