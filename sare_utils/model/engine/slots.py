"""The stock model, run over a cache that is allocated once and shared out in slots."""

from bisect import insort
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sare_utils.model import hardware
from sare_utils.model.confidence import SIGNALS, token_confidence
from sare_utils.model.engine import cuda
from sare_utils.model.engine.jobs import Activations, Request, Transcript
from sare_utils.model.engine.layout import Chunk, Layout, lay_out
from sare_utils.model.language_model import LanguageModel

Job = Request | Transcript


def uses_flash(device: torch.device) -> bool:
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


class SlotCache:
    """Keys and values for `cells` tokens and, if asked, the activations at the same cells."""

    def __init__(self, lm: LanguageModel, sharing: Sharing, cells: int, keep_activations: bool) -> None:
        self.lm, self.appetite = lm, hardware.appetite(lm.device)
        self.spare_cell = len(sharing.prefix) + cells
        self.longest = max(*sharing.sizes, len(sharing.prefix))
        self.slots: list[tuple[int, int]] = []
        total = self.spare_cell + 1
        self.keys, self.values = self._zeros(2, lm.n_layers, lm.n_kv_heads, total, lm.head_size)
        self.states = self._zeros(total, lm.n_layers + 2, lm.width) if keep_activations else None
        self.confidence = torch.zeros(total, len(SIGNALS), device=lm.device)
        self.graphs = cuda.Graphs(lm.device)
        self._share(0)
        for start in range(0, len(sharing.prefix), self.appetite.pass_tokens):
            self.forward([Chunk(0, start, False, sharing.prefix[start : start + self.appetite.pass_tokens])])
        self._share(len(sharing.prefix))

    def _share(self, cells: int) -> None:
        self.prefix = cells
        contiguous = torch.stack([self.keys[:, :, :cells], self.values[:, :, :cells]])
        self.prefix_copy = contiguous.to(hardware.product_dtype(self.lm.dtype, self.lm.device))

    def _zeros(self, *shape: int) -> Tensor:
        if self.lm.device.type != "cpu":
            return torch.zeros(shape, dtype=self.lm.dtype, device=self.lm.device)
        # NumPy asks the system for huge pages, which are quicker to fill and to read.
        memory = np.empty(np.prod(shape) * self.lm.dtype.itemsize, np.uint8)
        return torch.from_numpy(memory).view(self.lm.dtype).view(shape).zero_()

    def claim(self, size: int) -> int | None:
        """The first cell of a new slot, in the first gap that holds it. None if no gap does."""
        start = self.prefix
        for first, end in [*self.slots, (self.spare_cell, 0)]:
            if first - start >= size:
                insort(self.slots, (start, start + size))
                return start
            start = end
        return None

    def release(self, first: int) -> None:
        self.slots = [slot for slot in self.slots if slot[0] != first]

    def forward(self, chunks: Sequence[Chunk], graphed: bool = False) -> tuple[Layout, Tensor]:
        """Run the chunks through the model, and return the last layer's (tokens, d) states."""
        layout = lay_out(chunks, self.prefix)
        if not uses_flash(self.lm.device):
            from sare_utils.model.engine.cpu import CpuAttention  # a GPU has no need of Numba

            inputs = map(torch.from_numpy, (layout.ids, layout.positions, layout.cells))
            return layout, self._run(CpuAttention(self.keys, self.values, layout, self.prefix_copy), *inputs)

        def run(table: Tensor, counts: np.ndarray) -> Tensor:
            attend = cuda.FlashAttention(self.keys, self.values, table, counts, self.prefix, self.longest)
            return self._run(attend, attend.ids, attend.positions, attend.cells)

        tokens = len(layout.ids)
        if not graphed or tokens > cuda.GRAPH_TOKENS:
            return layout, run(cuda.pack(layout).to(self.lm.device), layout.counts)
        size = cuda.graph_size(tokens)
        table = cuda.pack(layout, size, self.spare_cell)
        return layout, self.graphs.run(lambda fixed: run(fixed, np.ones(size)), table)[:tokens]

    def _run(self, attend: Callable[..., Tensor], ids: Tensor, positions: Tensor, cells: Tensor) -> Tensor:
        states = self.lm.slot_forward(ids, positions, attend)
        if self.states is not None:
            self.states.index_copy_(0, cells, torch.stack(states, dim=1))
        return states[-1]

    def predict(self, hidden: Tensor, cells: np.ndarray, choose: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """The token after each cell, from `choose(logits, rows)`. Records the confidence in it."""
        at = torch.from_numpy(cells).to(hidden.device)
        group = max(1, self.appetite.logit_cells // self.lm.vocabulary)
        product = group * -(-self.appetite.pass_tokens // 8 // group)  # the product wants more rows
        chosen = []
        for start in range(0, len(hidden), product):
            for i, logits in enumerate(self.lm.head(hidden[start : start + product]).split(group)):
                rows = slice(start + i * group, start + i * group + len(logits))
                logits = logits.float()
                chosen.append(choose(logits, rows))
                if self.states is not None:
                    self.confidence[at[rows]] = token_confidence(logits, chosen[-1])
        return torch.cat(chosen)

    def activations(self, start: int, count: int) -> Activations | None:
        """Those of a response whose first token is in cell `start`. Logits come one cell earlier."""
        if self.states is None:
            return None
        return Activations(self.states[start : start + count], self.confidence[start - 1 : start + count - 1])
