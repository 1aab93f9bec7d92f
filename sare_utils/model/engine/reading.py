"""Teacher forcing over the KV cache, with no padding: reading text that is already written."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from sare_utils.model.engine.jobs import Activations, Transcript
from sare_utils.model.engine.kv_cache import KVCache, Sharing, allocate
from sare_utils.model.engine.layout import Chunk, lay_out
from sare_utils.model.language_model import LanguageModel


def read(
    lm: LanguageModel,
    transcripts: Sequence[Transcript],
    on_read: Callable[[Transcript, Activations], None],
    batch_size: int | None,
    pass_tokens: int,
) -> None:
    """Memory is that of one pass, or of the longest transcript."""
    sharing = Sharing(transcripts, lm.window)
    cells = max(*sharing.sizes, min(pass_tokens, sum(sharing.sizes)))
    cache = KVCache(lm, sharing, cells)
    for group in _groups(transcripts, sharing, cells, batch_size):
        ids: list[int] = []
        slots, responses = [], []
        for transcript in group:
            own = sharing.own_prompt(transcript) + transcript.response
            slots.append(Chunk(cache.prefix + len(ids), 0, sharing.shares(transcript), own))
            ids += own
            responses.append(slice(len(ids) - len(transcript.response), len(ids)))
        states = allocate(lm, len(ids), lm.n_layers + 2, lm.width)
        for chunks in _passes(slots, pass_tokens):
            layout = lay_out(chunks, cache.prefix)
            start = layout.cells[0] - cache.prefix
            torch.stack(cache.forward(layout), dim=1, out=states[start : start + len(layout.ids)])
        # A token's logits come from the states of the one before it.
        scored = np.r_[tuple(responses)]
        tokens = torch.from_numpy(np.array(ids)[scored]).to(lm.device)
        _, confidence = cache.predict(states[:, -1][scored - 1], lambda _, rows: tokens[rows], True)  # noqa: B023
        confidences = confidence.cpu().split([len(transcript.response) for transcript in group])
        for transcript, response, own_confidence in zip(group, responses, confidences, strict=True):
            on_read(transcript, Activations(states[response], own_confidence))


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
