"""Before the fast path is used, check it on this device and these libraries, in a fraction of a second."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sare_utils.model import hardware
from sare_utils.model.engine import cuda, decoding, kv_cache, reading, stock
from sare_utils.model.engine.jobs import Activations, Decoding, Request, Transcript
from sare_utils.model.engine.layout import Chunk, Layout, lay_out
from sare_utils.model.engine.sampling import Sampler
from sare_utils.model.language_model import LanguageModel

SPLIT_KEYS = 2500  # enough that a GPU shares one query's keys among its processors
ROUNDING = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}


class AttentionCase(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    prefix: int  # shared keys
    cached: int  # the longest slot's keys
    queries: int  # for each slot
    window: int | None = None
    graphed: bool = False


@torch.inference_mode()
def find_fault(lm: LanguageModel) -> str | None:
    """Why the model must not take the fast path, or None.

    The whole model is checked on a few tokens. A long text would take minutes on a CPU, so what only a long
    one reaches, a sliding window and the kernel for many keys, is checked on one layer of random numbers.
    """
    cached = max(SPLIT_KEYS, (lm.window or 0) + 100)
    for window in {None, lm.window}:
        for queries in (1, 40):
            prefix = 0 if window else 70
            case = AttentionCase(lm.n_heads, lm.n_kv_heads, lm.head_size, prefix, cached, queries, window)
            gap = attention_error(case._replace(graphed=queries == 1), lm.device, lm.dtype)
            if not gap < ROUNDING[lm.dtype]:
                return f"the fast path's self-check found its attention {gap:.1%} wrong on a long text"
    return _compare_with_stock(lm)


def attention_error(case: AttentionCase, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of a query's output, against the plain formula in float32."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    chunks, first = [], case.prefix
    for cached, shares in ((case.cached, True), (0, True), (37, False)):
        chunks.append(Chunk(first, cached, shares, [0] * case.queries))
        first += cached + case.queries + 3
    layout, scale = lay_out(chunks, case.prefix), case.size**-0.5
    both = normal(2, 1, case.kv_heads, first + 1, case.size)
    query = 3 * normal(1, case.heads, len(layout.ids), case.size)  # so that a few keys matter
    key, value = normal(2, 1, case.kv_heads, len(layout.ids), case.size)
    if case.window:  # and so that the last key inside the window does, and the first outside it
        edge = case.prefix + case.cached - case.window
        both[0, 0, :, edge : edge + 2] = query[0, :: case.heads // case.kv_heads, :1] / 2
    found = _attend(case, both, layout, (query, key, value), scale)[0, : len(layout.ids)].float()

    both[:, 0, :, layout.cells] = torch.cat([key, value])
    cells, own, firsts = np.arange(first + 1), layout.cells[:, None], layout.firsts[:, None]
    is_seen = (firsts <= cells) & (cells <= own) & (own - cells < (case.window or len(cells)))
    is_seen |= (cells < case.prefix) & layout.shares[:, None]
    grouped = query[0].float().view(case.kv_heads, -1, case.size)
    scores = (grouped @ both[0, 0].float().mT * scale).view(case.heads, len(layout.ids), -1)
    weights = scores.masked_fill_(torch.from_numpy(~is_seen).to(device), -torch.inf).softmax(-1)
    exact = (weights.view(case.kv_heads, -1, len(cells)) @ both[1, 0].float()).view(case.heads, -1, case.size)
    exact = exact.transpose(0, 1).flatten(1)
    return ((found.flatten(1) - exact).norm(dim=1) / exact.norm(dim=1)).max().item()


def _attend(
    case: AttentionCase, both: Tensor, layout: Layout, new: tuple[Tensor, Tensor, Tensor], scale: float
) -> Tensor:
    keys, values = both
    if not kv_cache.is_gpu(both.device):
        from sare_utils.model.engine.cpu import CpuAttention

        prefix = both[:, :, :, : case.prefix].to(hardware.product_dtype(both.dtype, both.device)).contiguous()
        return CpuAttention(keys, values, layout, prefix)(0, *new, scale, case.window)
    size = cuda.graph_size(len(layout.ids)) if case.graphed else None
    table = cuda.pack(layout, size, spare_cell=keys.shape[2] - 1)
    counts = np.ones(size) if size else layout.counts
    query, key, value = (torch.nn.functional.pad(x, (0, 0, 0, int(counts.sum()) - x.shape[2])) for x in new)

    def attend(fixed: Tensor) -> Tensor:
        attention = cuda.GpuAttention(keys, values, fixed, counts, case.prefix, case.cached + case.queries)
        return attention(0, query, key, value, scale, case.window)

    return cuda.Graphs(both.device).run(attend, table).clone() if size else attend(table.to(both.device))


def _compare_with_stock(lm: LanguageModel) -> str | None:
    """Decode and read two unequal prompts with a shared start, and compare with the stock model."""
    words = lm.encode("Step 1: Add 2 and 3, which gives 5.\nStep 2: Double it. The answer is 10.")[:16]
    results: list[tuple[Transcript, Activations]] = []

    def keep(transcript: Transcript, activations: Activations) -> None:
        results.append((transcript, activations))

    def keep_decoded(request: Request, response: list[int], activations: Activations | None) -> None:
        assert activations is not None
        keep(Transcript(request.row, request.prompt, response), activations)

    requests = deque([Request(0, words, 3, 0), Request(1, words[:4] + words[-3:], 4, 1)])
    job = Decoding(requests, Sampler(0, 1), frozenset(), keep_decoded, keep_activations=True)
    decoding.decode(lm, job, hardware.GB)
    transcripts = [transcript for transcript, _ in results]
    reading.read(lm, transcripts, keep, None, 64)
    expected: dict[int, Activations] = {}
    stock.read(lm, transcripts, lambda each, activations: expected.update({each.row: activations}), None, 64)

    tolerance = 1e-3 if lm.dtype == torch.float32 else 0.1
    for transcript, found in results:
        for ours, theirs in zip(found, expected[transcript.row], strict=True):
            gap = (ours.float().cpu() - theirs.float().cpu()).norm(dim=-1) / theirs.float().cpu().norm(dim=-1)
            if not gap.mean(0).max() < tolerance:
                return f"the fast path's self-check differed from the stock model by {gap.max():.1%}"
    return None
