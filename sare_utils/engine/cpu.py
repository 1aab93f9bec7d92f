"""Attention over the slot cache on a CPU.

torch's kernel pads rows to one length and is built for many queries a row. Decoding has one query a
row and unequal lengths, so a plain loop is several times faster. Numba needs no C compiler for it.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch
from numba import float32, int32
from torch import Tensor

from sare_utils.engine.layout import Layout

# Everything but the promise of no NaN or infinity, which would hide a broken model.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}
_NOTHING = np.float32(-1e30)


class CpuAttention:
    """One pass's attention. `keys` and `values` are (layers, heads, cells, head size)."""

    def __init__(self, keys: Tensor, values: Tensor, layout: Layout) -> None:
        self.keys, self.values, self.layout = keys, values, layout
        self.key_cells, self.value_cells = _array(keys), _array(values)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        layout = self.layout
        _, heads, tokens, size = query.shape
        groups = heads // key.shape[1]
        self.key_cells[layer][:, layout.cells] = _array(key)[0]
        self.value_cells[layer][:, layout.cells] = _array(value)[0]
        query = query.reshape(1, -1, groups * tokens, size).contiguous()
        if layout.prefix:
            # The public function withholds the log-sum-exp, which joins the prefix to a row's own part.
            seen, log_mass = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
                query,
                self.keys[layer, None, :, : layout.prefix],
                self.values[layer, None, :, : layout.prefix],
                scale=scale,
            )
        else:
            seen, log_mass = query, torch.empty(query.shape[:3])
        output = torch.empty(tokens, heads, size)
        _kernel(size, groups, query.dtype)(
            _array(query)[0],
            self.key_cells[layer],
            self.value_cells[layer],
            np.maximum(layout.firsts, layout.cells - window + 1) if window else layout.firsts,
            layout.cells,
            layout.shares,
            _array(seen.contiguous())[0],
            log_mass.contiguous().numpy()[0],
            np.float32(scale),
            output.numpy(),
        )
        return output.to(query.dtype)[None]


def _array(tensor: Tensor) -> np.ndarray:
    """The tensor's memory. NumPy has no bfloat16, so that comes as raw bits."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@numba.njit(fastmath=_FAST_MATH)
def _from_bfloat16(bits: np.uint16) -> np.float32:
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


@numba.njit(fastmath=_FAST_MATH)
def _from_float32(number: np.float32) -> np.float32:
    return number


@numba.njit(fastmath=_FAST_MATH)
def _exp(x: np.float32) -> np.float32:
    """e^x for x <= 0, to float32 precision. Unlike the C library's, it vectorises."""
    x = float32(-60) if x < float32(-60) else x
    halvings = np.rint(x * float32(1.4426950408889634))
    rest = x - halvings * float32(0.6931471805599453)
    series = float32(1 / 120) + rest * float32(1 / 720)
    series = float32(1 / 6) + rest * (float32(1 / 24) + rest * series)
    series = float32(1) + rest * (float32(1) + rest * (float32(0.5) + rest * series))
    return series * np.int32((int32(halvings) + int32(127)) << int32(23)).view(np.float32)


@cache
def _kernel(size: int, groups: int, dtype: torch.dtype) -> Callable[..., None]:
    """Compile for one head size, so that the inner loops unroll into vector instructions."""
    read = _from_bfloat16 if dtype == torch.bfloat16 else _from_float32

    @numba.njit(fastmath=_FAST_MATH, error_model="numpy")
    def attend_one(
        query: np.ndarray, keys: np.ndarray, values: np.ndarray, log_mass: np.float32,
        scores: np.ndarray, output: np.ndarray,
    ) -> None:  # fmt: skip
        """`output` holds the prefix's result on entry, of total weight e^log_mass."""
        count, top = len(keys), log_mass
        for cell in range(count):
            score = float32(0)
            for i in range(size):
                score += query[i] * read(keys[cell, i])
            scores[cell] = score
            top = score if score > top else top
        total = prefix_weight = _exp(log_mass - top)
        for cell in range(count):
            scores[cell] = _exp(scores[cell] - top)
            total += scores[cell]
        for i in range(size):
            output[i] *= prefix_weight
        for cell in range(0, count - 3, 4):
            a, b, c, d = scores[cell], scores[cell + 1], scores[cell + 2], scores[cell + 3]
            four = values[cell : cell + 4]
            for i in range(size):
                pair = a * read(four[0, i]) + b * read(four[1, i])
                output[i] += pair + c * read(four[2, i]) + d * read(four[3, i])
        for cell in range(count - count % 4, count):
            a, one = scores[cell], values[cell]
            for i in range(size):
                output[i] += a * read(one[i])
        for i in range(size):
            output[i] /= total

    @numba.njit(fastmath=_FAST_MATH, error_model="numpy", parallel=True)
    def attend(
        queries: np.ndarray, keys: np.ndarray, values: np.ndarray, firsts: np.ndarray, lasts: np.ndarray,
        shares: np.ndarray, seen: np.ndarray, log_mass: np.ndarray, scale: np.float32, output: np.ndarray,
    ) -> None:  # fmt: skip
        tokens = len(lasts)
        for task in numba.prange(len(keys) * tokens):
            head, token = int32(task) // tokens, int32(task) % tokens
            first, end = firsts[token], lasts[token] + 1
            query, scores = np.empty(size, np.float32), np.empty(end - first, np.float32)
            for group in range(groups):
                row, result = group * tokens + token, output[token, head * groups + group]
                for i in range(size):
                    query[i] = read(queries[head, row, i]) * scale
                    result[i] = read(seen[head, row, i])
                mass = log_mass[head, row] if shares[token] else _NOTHING
                attend_one(query, keys[head, first:end], values[head, first:end], mass, scores, result)

    # Numba starts a thread for every core, and would leave torch's shared OpenMP pool at that count.
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.get_num_threads()))
    torch.set_num_threads(threads)
    return attend
