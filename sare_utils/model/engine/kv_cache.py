"""The stock model, run over a KV cache that is allocated once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sare_utils.model import hardware
from sare_utils.model.confidence import token_confidence
from sare_utils.model.engine import cuda
from sare_utils.model.engine.jobs import Request, Transcript
from sare_utils.model.engine.layout import Chunk, Layout, lay_out
from sare_utils.model.language_model import LanguageModel

Job = Request | Transcript


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def common_start(prompts: Sequence[list[int]]) -> list[int]:
    first, last = min(prompts), max(prompts)  # what these two share, all between them share
    return first[: next((i for i, token in enumerate(first) if token != last[i]), None)]


class Sharing:
    """The prefix that the jobs' prompts have in common, and what is left for each job's slot."""

    def __init__(self, jobs: Sequence[Job], window: int | None) -> None:
        self.window = window
        # A slot keeps its prompt's last token, whose logits give the response's first.
        prompts = [job.prompt[:-1] for job in jobs if self.shares(job)]
        self.prefix: list[int] = common_start(prompts) if len(prompts) > 1 else []
        self.sizes = [self.slot_size(job) for job in jobs]

    def shares(self, job: Job) -> bool:
        """A sliding window would move off the prefix, so a longer job holds its own copy."""
        return self.window is None or job.length <= self.window

    def own_prompt(self, job: Job) -> list[int]:
        return job.prompt[len(self.prefix) * self.shares(job) :]

    def slot_size(self, job: Job) -> int:
        return job.length - len(self.prefix) * self.shares(job)


def allocate(lm: LanguageModel, *shape: int) -> Tensor:
    """Uninitialised memory beside the model. On a CPU, a page costs nothing until it is written."""
    if lm.device.type != "cpu":
        return torch.empty(shape, dtype=lm.dtype, device=lm.device)
    # NumPy asks the system for huge pages, which are quicker to fill and to read.
    memory = np.empty(np.prod(shape) * lm.dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(lm.dtype).view(shape)


class KVCache:
    """Keys and values for the shared prefix, and for `cells` further tokens."""

    def __init__(self, lm: LanguageModel, sharing: Sharing, cells: int) -> None:
        self.lm, self.cells, self.limits = lm, cells, hardware.batch_limits(lm.device)
        self.spare_cell = len(sharing.prefix) + cells  # for a graph's padding tokens
        self.longest = max(*sharing.sizes, len(sharing.prefix))
        self.both = allocate(lm, 2, lm.n_layers, lm.n_kv_heads, self.spare_cell + 1, lm.head_size)
        self.keys, self.values = self.both
        self.graphs = cuda.Graphs(lm.device)
        self._share(0)
        for start in range(0, len(sharing.prefix), self.limits.pass_tokens):
            tokens = sharing.prefix[start : start + self.limits.pass_tokens]
            self.forward(lay_out([Chunk(0, start, False, tokens)], 0))
        self._share(len(sharing.prefix))

    def _share(self, cells: int) -> None:
        self.prefix = cells
        dtype = hardware.product_dtype(self.lm.dtype, self.lm.device)
        self.prefix_copy = self.both[:, :, :, :cells].to(dtype, copy=True).contiguous()

    def copy(self, source: int, target: int, count: int) -> None:
        cells = self.both[:, :, :, source : source + count]
        self.both[:, :, :, target : target + count] = cells.clone() if abs(source - target) < count else cells

    def forward(self, layout: Layout) -> list[Tensor]:
        """Run a pass's tokens through the model, and give their L + 2 (tokens, d) hidden states."""
        if is_gpu(self.lm.device):
            return self._forward_on_gpu(cuda.pack(layout).to(self.lm.device), layout.counts)
        from sare_utils.model.engine.cpu import CpuAttention  # a GPU has no need of Numba

        attend = CpuAttention(self.keys, self.values, layout, self.prefix_copy)
        return self.lm.slot_forward(torch.from_numpy(layout.ids), torch.from_numpy(layout.positions), attend)

    def _forward_on_gpu(self, table: Tensor, counts: np.ndarray) -> list[Tensor]:
        attend = cuda.GpuAttention(self.keys, self.values, table, counts, self.prefix, self.longest)
        return self.lm.slot_forward(attend.ids, attend.positions, attend)

    def decode(self, layout: Layout, pool: Tensor, places: np.ndarray) -> Tensor:
        """`forward`, with each token's states put at its place in `pool`. Gives the last layer's."""

        def hold(states: list[Tensor], at: Tensor) -> Tensor:
            if len(pool) > 1:
                pool.index_copy_(0, at, torch.stack(states, dim=1))
            return states[-1]

        tokens = len(layout.ids)
        if not is_gpu(self.lm.device) or tokens > cuda.GRAPH_TOKENS:
            return hold(self.forward(layout), torch.from_numpy(places).to(pool.device))
        size = cuda.graph_size(tokens)
        padded_places = np.pad(places, (0, size + 2 - tokens), constant_values=len(pool) - 1)
        table = torch.cat(
            [cuda.pack(layout, size, self.spare_cell), torch.from_numpy(padded_places).int()[None]]
        )

        def run(fixed: Tensor) -> Tensor:
            return hold(self._forward_on_gpu(fixed[:-1], np.ones(size)), fixed[-1, :size].long())

        return self.graphs.run(run, table)[:tokens]

    def predict(
        self, hidden: Tensor, choose: Callable[[Tensor, slice], Tensor], with_confidence: bool
    ) -> tuple[Tensor, Tensor]:
        """The token after each row, from `choose(logits, rows)`, and if asked the confidence in it."""
        group = max(1, self.limits.logit_numbers // self.lm.vocabulary)
        product = group * -(-self.limits.pass_tokens // 8 // group)  # the product wants more rows
        chosen, confidence = [], []
        for start in range(0, len(hidden), product):
            for i, logits in enumerate(self.lm.head(hidden[start : start + product]).split(group)):
                first = start + i * group
                logits = logits.float()
                chosen.append(choose(logits, slice(first, first + len(logits))))
                confidence.append(token_confidence(logits, chosen[-1]) if with_confidence else torch.empty(0))
        return torch.cat(chosen), torch.cat(confidence)
