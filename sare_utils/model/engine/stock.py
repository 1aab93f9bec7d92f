"""The same two jobs through the library's own batching, for models that may not take the fast path."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sare_utils.model import hardware
from sare_utils.model.confidence import token_confidence
from sare_utils.model.engine.jobs import Activations, Decoding, Request, Transcript
from sare_utils.model.language_model import LanguageModel


def decode(lm: LanguageModel, job: Decoding, budget: int) -> None:
    """Empty the job's queue. If this raises, the unfinished requests are back in it."""
    widest = job.batch_size or hardware.batch_limits(lm.device).rows // 4
    while job.queue:
        batch = [job.queue[0]]
        for request in list(job.queue)[1:widest]:
            longest = max(each.length for each in [*batch, request])
            # The library copies its cache as it grows, and a batch runs to one limit.
            fits = 2 * (len(batch) + 1) * longest * lm.cache_bytes <= budget
            if not fits or longest > lm.batchable_length or request.limit != batch[0].limit:
                break
            batch.append(request)
        for request, response in zip(batch, _generate(lm, batch, job), strict=True):
            job.on_finish(request, response, None)
            job.queue.remove(request)


def _generate(lm: LanguageModel, batch: list[Request], job: Decoding) -> list[list[int]]:
    width = max(len(request.prompt) for request in batch)
    padding = [width - len(request.prompt) for request in batch]
    ids = torch.tensor([[0] * pad + each.prompt for pad, each in zip(padding, batch, strict=True)])
    mask = torch.arange(width) >= torch.tensor(padding)[:, None]
    streams = np.array([request.stream for request in batch], np.uint64)
    stops = torch.tensor(sorted(job.stop_ids), dtype=torch.long, device=lm.device)

    def draw(so_far: Tensor, logits: Tensor) -> Tensor:
        """Our sampler decides, and the library's greedy search is left one choice."""
        job.on_tokens(int((~torch.isin(so_far[:, width:], stops).any(-1)).sum()))
        tokens = job.sampler(logits, streams, np.full(len(batch), so_far.shape[1] - width))
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    output = lm.model.generate(
        input_ids=ids.to(lm.device),
        attention_mask=mask.long().to(lm.device),
        max_new_tokens=batch[0].limit,
        logits_processor=[draw],
        eos_token_id=sorted(job.stop_ids) or None,
        pad_token_id=0,
    )
    rows = output[:, width:].tolist()
    return [row[: next((i for i, token in enumerate(row) if token in job.stop_ids), None)] for row in rows]


def read(
    lm: LanguageModel,
    transcripts: Sequence[Transcript],
    on_read: Callable[[Transcript, Activations], None],
    batch_size: int | None,
    pass_tokens: int,
) -> None:
    """Teacher forcing in batches padded on the right, where padding cannot reach a real token."""
    group = max(1, 2**24 // lm.vocabulary)
    for batch in padded_batches(transcripts, min(pass_tokens * 2, lm.batchable_length), batch_size):
        width = batch[-1].length
        rows = [each.prompt + each.response + [0] * (width - each.length) for each in batch]
        ids = torch.tensor(rows, device=lm.device)
        states, head_input = lm.stock_forward(ids)
        for row, transcript in enumerate(batch):
            start, end = len(transcript.prompt), transcript.length
            pieces = zip(
                head_input[row, start - 1 : end - 1].split(group),
                ids[row, start:end].split(group),
                strict=True,
            )
            confidence = torch.cat([token_confidence(lm.stock_logits(h), tokens) for h, tokens in pieces])
            own = torch.stack([layer[row, start:end].to(lm.device) for layer in states], dim=1)
            on_read(transcript, Activations(own, confidence))


def padded_batches(
    transcripts: Sequence[Transcript], tokens: int, batch_size: int | None
) -> Iterator[list[Transcript]]:
    batch: list[Transcript] = []
    for transcript in sorted(transcripts, key=lambda each: each.length):
        if batch and ((len(batch) + 1) * transcript.length > tokens or len(batch) == batch_size):
            yield batch
            batch = []
        batch.append(transcript)
    yield batch
