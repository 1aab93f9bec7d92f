"""Continuous batching: every pass advances all live sequences, and a finished one's place is refilled."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sare_utils.model import hardware
from sare_utils.model.engine.jobs import Activations, Decoding, Request
from sare_utils.model.engine.kv_cache import KVCache, Sharing, allocate
from sare_utils.model.engine.layout import lay_out_arrays, ranges
from sare_utils.model.engine.sequences import HeldStates, Sequences
from sare_utils.model.engine.slots import HEADROOM, Slots
from sare_utils.model.language_model import LanguageModel

HELD_TOKENS = 80  # whose hidden states a sequence holds on average, while it waits for a step to end
OFFER_EVERY = 8  # tokens, since finding where steps end takes time


class MemoryPlan(NamedTuple):
    rows: int  # the most live sequences
    cells: int  # of the KV cache
    held: int  # tokens whose hidden states can be held


def plan_memory(lm: LanguageModel, sharing: Sharing, job: Decoding, budget: int) -> MemoryPlan:
    """Divide the budget as sequences of a usual length would. One sequence always fits, at any length."""
    sizes, limits = np.array(sharing.sizes), np.array([request.limit for request in job.queue])
    rows = min(job.batch_size or hardware.batch_limits(lm.device).rows, len(sizes))
    held = 0
    if job.keep_activations:
        usual = np.minimum(limits, job.expected_tokens).mean()
        row_held = min(HELD_TOKENS, usual)
        row_bytes = row_held * lm.state_bytes + ((sizes - limits).mean() + usual) * lm.cache_bytes
        held = int(
            min(budget / row_bytes * row_held, rows * np.minimum(limits, 2 * job.expected_tokens).max())
        )
        rows = max(1, min(rows, int(1.5 * held / row_held)))
    cells = min(int(np.sort(sizes)[-rows:].sum()), (budget - held * lm.state_bytes) // lm.cache_bytes)
    cells = max(cells, int(sizes.max()))
    return MemoryPlan(max(1, min(rows, cells // min(HEADROOM, int(sizes.min())))), cells, held)


def decode(lm: LanguageModel, job: Decoding, budget: int) -> None:
    """Empty the job's queue. If this raises, the unfinished requests are back in it."""
    decoder = Decoder(lm, job, budget)
    try:
        while job.queue or decoder.sequences.requests:
            decoder.admit()
            for row in decoder.advance():
                decoder.finish(row)
    finally:
        job.queue.extendleft(reversed(decoder.sequences.requests.values()))


def _is_same_task(one: Request, other: Request) -> bool:
    return one.prompt == other.prompt and one.limit == other.limit


class Decoder:
    def __init__(self, lm: LanguageModel, job: Decoding, budget: int) -> None:
        self.job, self.limits = job, hardware.batch_limits(lm.device)
        self.stop_ids = np.array(sorted(job.stop_ids), np.int64)
        sharing, longest = Sharing(list(job.queue), lm.window), max(request.limit for request in job.queue)
        plan = plan_memory(lm, sharing, job, budget)
        self.cache = KVCache(lm, sharing, plan.cells)
        self.sequences = Sequences(plan.rows, sharing, longest)
        self.slots = Slots(self.cache, self.sequences, job.expected_tokens)
        self.held = HeldStates(allocate(lm, plan.held + 1, lm.n_layers + 2, lm.width), plan.rows, longest)
        self.same_prompt: dict[int, int] = {}  # a row that has yet to start -> an older one with its prompt

    def admit(self) -> None:
        table, queue = self.sequences, self.job.queue
        while queue and table.free_rows:
            newest = next(reversed(table.requests), None)
            row = self._begin(queue.popleft())
            if newest is not None and _is_same_task(table.requests[newest], table.requests[row]):
                self.same_prompt[row] = newest
        for row in self.slots.grow():
            self.held.clear(row)
        rows = table.rows
        if len(waiting := rows[table.capacity[rows] == 0]):
            self.slots.admit(waiting)

    def _begin(self, request: Request) -> int:
        row = self.sequences.add(request)
        self.held.begin(row, self.job.keep_activations)
        return row

    def _copy_prompts(self) -> list[int]:
        """Samples of one problem compute their prompt once. Gives the rows that still wait for theirs."""
        table = self.sequences
        for row, older in list(self.same_prompt.items()):
            count = table.n_prompt[row] - 1  # the last token gives the first logits
            if table.capacity[row] and table.cached[older] >= count:
                self.cache.copy(table.first[older], table.first[row], count)
                table.cached[row] = count
            if table.capacity[row] and (table.cached[older] >= count or not table.capacity[older]):
                del self.same_prompt[row]
        return list(self.same_prompt)

    def advance(self) -> np.ndarray:
        """One pass: a token or more for each decoding row, and as much prompt as fits. Gives those done."""
        table = self.sequences
        rows = table.running
        if self.same_prompt:
            rows = rows[~np.isin(rows, self._copy_prompts())]
        unread = table.length[rows] - table.cached[rows]
        room = max(1, self.limits.pass_tokens - int((unread == 1).sum()))
        prompts = np.where(unread > 1, unread, 0)
        counts = np.where(unread > 1, np.clip(room - (prompts.cumsum() - prompts), 0, unread), 1)
        draws = (counts == unread).astype(np.int64)
        if (spare := self.limits.idle_rows // len(rows)) and draws.any():
            guesses = np.array(
                [table.draft(row, spare) if draw else 0 for row, draw in zip(rows, draws, strict=True)]
            )
            counts, draws = counts + guesses, draws + guesses
        rows, draws, counts = rows[counts > 0], draws[counts > 0], counts[counts > 0]

        row_of, in_slot = np.repeat(rows, counts), ranges(table.cached[rows], counts)
        positions = in_slot - table.n_prompt[row_of]  # in the response
        self._make_room_for_states(row_of, positions)
        slots = table.first[rows], table.cached[rows], table.shares[rows]
        layout = lay_out_arrays(self.cache.prefix, *slots, counts, table.tokens[row_of, in_slot])
        hidden = self.cache.decode(layout, self.held.pool, self.held.assign(row_of, positions))
        table.cached[rows] += counts
        self.job.on_prefill(int((positions < -1).sum()))
        if not draws.any():
            return rows[:0]

        drawing = ranges(counts.cumsum() - draws, draws)  # each row's last tokens
        drawn = self._draw(hidden[drawing], row_of[drawing], positions[drawing] + 1)
        before = table.length[rows].sum()
        finished = table.accept(rows[draws > 0], draws[draws > 0], drawn, self.stop_ids)
        self.job.on_tokens(int(table.length[rows].sum() - before))
        return finished

    def _draw(self, hidden: torch.Tensor, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        streams, with_confidence = self.sequences.stream[rows], self.job.keep_activations

        def choose(logits: torch.Tensor, part: slice) -> torch.Tensor:
            return self.job.sampler(logits, streams[part], positions[part])

        drawn, confidence = self.cache.predict(hidden, choose, with_confidence)
        if with_confidence:
            self.sequences.confidence[rows, positions] = confidence.cpu().numpy()
        return drawn.cpu().numpy()

    def _make_room_for_states(self, row_of: np.ndarray, positions: np.ndarray) -> None:
        """Hand over the states of steps that have ended. Failing that, leave a trace to a second pass."""
        table, held = self.sequences, self.held
        if held.count_new(row_of, positions) <= held.n_free:
            return
        rows = table.running
        read = table.cached[rows] - table.n_prompt[rows]
        is_due = held.is_wanted[rows] & (read >= held.offered_at[rows] + OFFER_EVERY)
        for row, count in zip(rows[is_due].tolist(), read[is_due].tolist(), strict=True):
            held.offered_at[row] = count
            response = table.response(row)[:count]
            self.job.on_partial(table.requests[row], response, int(held.start[row]), partial(held.take, row))
        while held.count_new(row_of, positions) > held.n_free:
            wanted = rows[held.is_wanted[rows]]
            row = wanted[np.argmax(held.end[wanted] - held.start[wanted])]
            held.clear(row)
            held.is_wanted[row] = False

    def finish(self, row: int) -> None:
        table, queue = self.sequences, self.job.queue
        request, response, activations = table.requests[row], table.response(row), None
        if self.held.is_wanted[row]:
            confidence = torch.from_numpy(table.confidence[row, : len(response)].copy())
            activations = Activations(self.held.take(row, len(response)), confidence)
        self.job.on_finish(request, response, activations)
        self.slots.note_finished(len(response))
        self.held.clear(row)
        first, capacity = table.first[row], table.capacity[row]
        table.remove(row)
        if queue and _is_same_task(queue[0], request):
            # A retry, or the next sample, takes over the row and its slot, which holds the prompt already.
            row = self._begin(queue.popleft())
            table.first[row], table.capacity[row], table.cached[row] = (
                first,
                capacity,
                table.n_prompt[row] - 1,
            )
        else:
            self.same_prompt = {each: older for each, older in self.same_prompt.items() if older != row}
