"""Float32 rows times bfloat16 weights, as loops that Numba compiles."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import scipy.linalg  # noqa: F401 - loads the BLAS that Numba calls, so that its threads can be limited
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

from sare_utils.model.numba_loops import FAST_MATH, as_array, from_bfloat16, keep_to_torch_threads

_BLOCK_OUTPUTS, _BLOCK_INPUTS = 48, 2048  # such a block of weights stays in a core's L2 cache
_BLAS_OUTPUTS = 1024  # enough to repay BLAS for copying the rows


def loop_product(rows: Tensor, weight: Tensor) -> Tensor:
    padded = nn.functional.pad(rows, (0, 0, 0, -len(rows) % 4)).contiguous()
    output = rows.new_zeros(len(padded), len(weight) + -len(weight) % 3)
    _compiled_product()(as_array(padded), as_array(weight), as_array(output))
    return output[: len(rows), : len(weight)].contiguous()


def blas_product(rows: Tensor, weight: Tensor) -> Tensor:
    """Each of torch's threads widens a block of weights and calls BLAS, whose own threads would compete."""
    output = rows.new_empty(len(rows), len(weight))
    share = math.ceil(len(weight) / torch.get_num_threads())
    block = math.ceil(share / math.ceil(share / _BLAS_OUTPUTS))  # so that the threads end together
    with _blas().limit(limits=1):
        _compiled_blas_product()(as_array(rows.contiguous()), as_array(weight), as_array(output), block)
    return output


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _compiled_blas_product() -> Callable[[np.ndarray, np.ndarray, np.ndarray, int], None]:
    @numba.njit(parallel=True)
    def multiply(rows: np.ndarray, weight: np.ndarray, output: np.ndarray, block: int) -> None:
        for index in numba.prange((len(weight) - 1) // block + 1):
            first: Any = np.int64(index) * block
            _widen_and_multiply(rows, weight[first : first + block], output[:, first : first + block])

    keep_to_torch_threads()
    return multiply


@numba.njit
def _widen_and_multiply(rows: np.ndarray, weight: np.ndarray, output: np.ndarray) -> None:
    wide = np.empty(weight.shape, np.float32)
    for i in range(wide.shape[0]):
        for j in range(wide.shape[1]):
            wide[i, j] = from_bfloat16(weight[i, j])
    product = np.dot(rows, wide.T)
    for i in range(product.shape[0]):
        for j in range(product.shape[1]):
            output[i, j] = product[i, j]


@numba.njit(fastmath=FAST_MATH)
def _add_tile(rows: Any, weights: Any, output: np.ndarray, row: int, column: int) -> None:
    """Four rows by three weights: the twelve sums and their operands just fill AVX2's registers."""
    (a, b, c, d), (u_bits, v_bits, w_bits) = rows, weights
    au = av = aw = bu = bv = bw = cu = cv = cw = du = dv = dw = np.float32(0)
    for i in range(len(a)):
        u, v, w = from_bfloat16(u_bits[i]), from_bfloat16(v_bits[i]), from_bfloat16(w_bits[i])
        au, av, aw = au + a[i] * u, av + a[i] * v, aw + a[i] * w
        bu, bv, bw = bu + b[i] * u, bv + b[i] * v, bw + b[i] * w
        cu, cv, cw = cu + c[i] * u, cv + c[i] * v, cw + c[i] * w
        du, dv, dw = du + d[i] * u, dv + d[i] * v, dw + d[i] * w
    sums = (au, av, aw), (bu, bv, bw), (cu, cv, cw), (du, dv, dw)
    for i in range(4):
        for j in range(3):
            output[row + i, column + j] += sums[i][j]


@cache
def _compiled_product() -> Callable[[np.ndarray, np.ndarray, np.ndarray], None]:
    @numba.njit(parallel=True)
    def multiply(rows: np.ndarray, weight: np.ndarray, output: np.ndarray) -> None:
        last = len(weight) - 1  # stands in for the weights of the output's padding
        for block in numba.prange(last // _BLOCK_OUTPUTS + 1):
            first: Any = np.int64(block) * _BLOCK_OUTPUTS
            for start in range(0, rows.shape[1], _BLOCK_INPUTS):
                part = slice(start, start + _BLOCK_INPUTS)
                for i in range(0, len(rows), 4):
                    four = rows[i, part], rows[i + 1, part], rows[i + 2, part], rows[i + 3, part]
                    for j in range(first, min(first + _BLOCK_OUTPUTS, len(weight)), 3):
                        second, third = min(j + 1, last), min(j + 2, last)
                        three = weight[j, part], weight[second, part], weight[third, part]
                        _add_tile(four, three, output, i, j)

    keep_to_torch_threads()
    return multiply
