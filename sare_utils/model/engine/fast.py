"""Continuous batching over the slot cache: decoding, and reading text that is already written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sare_utils.model import hardware
from sare_utils.model.engine.drafts import Drafter
from sare_utils.model.engine.jobs import Activations, Decoding, Request, Transcript
from sare_utils.model.engine.layout import Chunk
from sare_utils.model.engine.slots import Sharing, SlotCache
from sare_utils.model.language_model import LanguageModel


@dataclass(eq=False)
class _Sequence:
    request: Request
    first: int
    shares: bool
    tokens: list[int]  # the slot's part of the prompt, then the response so far
    n_prompt: int
    drafter: Drafter
    cached: int = 0

    def accept(self, guessed: list[int], drawn: list[int], stop_ids: frozenset[int]) -> bool:
        """Take the drawn tokens as far as the guesses before them were right. True once finished."""
        for token, guess in zip(drawn, [*guessed, None], strict=True):
            # The last token allowed goes through the model too, for its states.
            if token in stop_ids or len(self.tokens) == self.n_prompt + self.request.limit:
                return True
            self.tokens.append(token)
            if token != guess:
                break
            self.cached += 1
        return False


def plan_cache(lm: LanguageModel, sizes: Sequence[int], job: Decoding, budget: int) -> tuple[int, bool]:
    """How many cells to allocate, and whether to keep activations in them."""
    appetite = hardware.appetite(lm.device)
    mean = sum(sizes) / len(sizes)
    wanted = min(job.batch_size or appetite.rows, len(sizes)) * mean

    def cells(bytes_each: int) -> int:
        return max(*sizes, min(round(wanted), budget // bytes_each))

    lean, full = cells(lm.cache_bytes), cells(lm.cache_bytes + lm.state_bytes)
    # In units of one pass, a token costs 1 + idle_rows / rows. Activations take rows and save a pass.
    pays = appetite.idle_rows * mean * (1 / full - 1 / lean) < 1
    keep = job.keep_activations and pays and max(sizes) * (lm.cache_bytes + lm.state_bytes) <= budget
    return (full if keep else lean), keep


def decode(lm: LanguageModel, job: Decoding, budget: int) -> None:
    """Empty the job's queue. If this raises, the unfinished requests are back in it."""
    sharing = Sharing(list(job.queue), lm.window)
    cache = SlotCache(lm, sharing, *plan_cache(lm, sharing.sizes, job, budget))
    live: list[_Sequence] = []
    try:
        while job.queue or live:
            while job.queue and len(live) < (job.batch_size or cache.appetite.rows):
                if (first := cache.claim(sharing.slot_size(job.queue[0]))) is None:
                    break
                request = job.queue.popleft()
                own = sharing.own_prompt(request)
                live.append(_Sequence(request, first, sharing.shares(request), own, len(own), Drafter()))
            for done in _advance(cache, live, job):
                response = done.tokens[done.n_prompt :]
                activations = cache.activations(done.first + done.n_prompt, len(response))
                job.on_finish(done.request, response, activations)
                live.remove(done)
                if job.queue and _is_same_task(job.queue[0], done.request):
                    # A retry takes over the slot, which holds its prompt already.
                    own = done.tokens[: done.n_prompt]
                    retry = job.queue.popleft()
                    live.append(
                        _Sequence(retry, done.first, done.shares, own, len(own), Drafter(), len(own) - 1)
                    )
                else:
                    cache.release(done.first)
    finally:
        job.queue.extendleft(sequence.request for sequence in reversed(live))


def _is_same_task(one: Request, other: Request) -> bool:
    return one.prompt == other.prompt and one.limit == other.limit


def _advance(cache: SlotCache, live: list[_Sequence], job: Decoding) -> list[_Sequence]:
    """One pass: a token or more for each decoding sequence, and as much prompt as fits beside them."""
    room = cache.appetite.pass_tokens
    rows: list[int] = []  # of the pass, where a token is drawn
    chunks, drawing, streams, positions, fed = [], [], [], [], 0
    spare = cache.appetite.idle_rows // len(live)
    for sequence in live:
        known = sequence.tokens[sequence.cached : sequence.cached + max(1, room - fed)]
        if sequence.cached < sequence.n_prompt and fed >= room:
            continue
        start = sequence.cached
        sequence.cached += len(known)
        guessed = []
        if sequence.cached == len(sequence.tokens):
            written = sequence.cached - sequence.n_prompt
            if spare:
                guessed = sequence.drafter.guess(
                    sequence.tokens, min(spare, sequence.request.limit - written)
                )
            drawing.append((sequence, guessed, len(rows)))
            for ahead in range(len(guessed) + 1):
                rows.append(fed + len(known) - 1 + ahead)
                streams.append(sequence.request.stream)
                positions.append(written + ahead)
        chunks.append(Chunk(sequence.first, start, sequence.shares, known + guessed))
        fed += len(known) + len(guessed)

    layout, hidden = cache.forward(chunks, graphed=True)
    if not rows:
        return []
    stream_of, position_of = np.array(streams, np.uint64), np.array(positions)
    drawn = cache.predict(
        hidden[rows],
        layout.cells[rows],
        lambda logits, part: job.sampler(logits, stream_of[part], position_of[part]),
    ).tolist()

    finished, before = [], sum(len(sequence.tokens) for sequence in live)
    for sequence, guessed, at in drawing:
        if sequence.accept(guessed, drawn[at : at + len(guessed) + 1], job.stop_ids):
            finished.append(sequence)
    job.on_tokens(sum(len(sequence.tokens) for sequence in live) - before)
    return finished


def read(
    lm: LanguageModel,
    transcripts: Sequence[Transcript],
    on_read: Callable[[Transcript, Activations], None],
    batch_size: int | None,
    pass_tokens: int,
) -> None:
    """Teacher forcing with no padding. Memory is that of one pass, or of the longest transcript."""
    sharing = Sharing(transcripts, lm.window)
    cells = max(*sharing.sizes, min(pass_tokens, sum(sharing.sizes)))
    cache = SlotCache(lm, sharing, cells, keep_activations=True)
    for group in _groups(transcripts, sharing, cells, batch_size):
        ids: list[int] = []
        slots, starts = [], []
        for transcript in group:
            own = sharing.own_prompt(transcript)
            first = cache.prefix + len(ids)
            slots.append(Chunk(first, 0, sharing.shares(transcript), own + transcript.response))
            starts.append(first + len(own))
            ids += slots[-1].tokens
        for chunks in _passes(slots, pass_tokens):
            cache.forward(chunks)
        cells_before = np.concatenate(
            [np.arange(len(each.response)) + start - 1 for each, start in zip(group, starts, strict=True)]
        )
        _score(cache, cells_before, np.array(ids)[cells_before + 1 - cache.prefix])
        for transcript, start in zip(group, starts, strict=True):
            activations = cache.activations(start, len(transcript.response))
            assert activations is not None
            on_read(transcript, activations)


def _score(cache: SlotCache, cells: np.ndarray, next_tokens: np.ndarray) -> None:
    assert cache.states is not None
    tokens = torch.from_numpy(next_tokens).to(cache.lm.device)
    cache.predict(cache.states[:, -1][cells], cells, lambda logits, rows: tokens[rows])


def _groups(
    transcripts: Sequence[Transcript], sharing: Sharing, cells: int, batch_size: int | None
) -> Iterator[list[Transcript]]:
    group: list[Transcript] = []
    used = 0
    for transcript in transcripts:
        if used + sharing.slot_size(transcript) > cells or len(group) == batch_size:
            yield group
            group, used = [], 0
        group.append(transcript)
        used += sharing.slot_size(transcript)
    yield group


def _passes(slots: list[Chunk], pass_tokens: int) -> Iterator[list[Chunk]]:
    """Whole slots where they fit in a pass, and a long one in pieces."""
    chunks: list[Chunk] = []
    fed = 0
    for slot in slots:
        for start in range(0, len(slot.tokens), pass_tokens):
            piece = slot.tokens[start : start + pass_tokens]
            if fed + len(piece) > pass_tokens:
                yield chunks
                chunks, fed = [], 0
            chunks.append(slot._replace(cached=start, tokens=piece))
            fed += len(piece)
    yield chunks
