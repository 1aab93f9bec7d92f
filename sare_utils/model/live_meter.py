"""Measure a trace's steps as they end, so that decoding need not hold a long trace's hidden states."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from sare_utils.columns import Row
from sare_utils.model.engine.jobs import Activations, Request
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.measurement import split_response
from sare_utils.model.meter import Meter, Tally
from sare_utils.text.steps import MIN_TOKENS, align, token_ends

_CONTEXT_TOKENS = 8  # decoded again before new tokens, since a token's text can depend on its neighbours


@dataclass
class _Begun:
    prompt: str
    tally: Tally = field(default_factory=Tally)
    token_ends: list[int] = field(default_factory=list)


class LiveMeter:
    """Where a step ends is a guess until the response is whole. A wrong guess costs only a second pass."""

    def __init__(self, lm: LanguageModel, meter: Meter, mode: str) -> None:
        self.lm, self.meter, self.mode = lm, meter, mode
        self.begun: dict[int, _Begun] = {}  # by the request's row

    def take_ended_steps(
        self, request: Request, ids: list[int], n_taken: int, take: Callable[[int], Tensor]
    ) -> None:
        if n_taken == 0:  # a new attempt, or one that has started again
            self.begun[request.row] = _Begun(self.lm.decode(request.prompt))
        begun, text = self.begun[request.row], self.lm.decode(ids)
        known = max(0, len(begun.token_ends) - _CONTEXT_TOKENS)
        start = max(0, known - _CONTEXT_TOKENS)
        offset = len(text) - len(self.lm.decode(ids[start:]))
        begun.token_ends[known:] = [
            offset + end for end in token_ends(ids[start:], self.lm.decode)[known - start :]
        ]

        alignment = align(text, begun.token_ends, self.mode, prompt=begun.prompt)
        if self.mode == "auto" and alignment.mode == "lines":
            return  # one blank line, yet to come, would make paragraphs of them
        spans, done = alignment.spans, begun.tally.spans
        # The last step is still being written, and a short one may yet be joined to the step before it.
        ended = spans[:-1] if spans and spans[-1].n_tokens >= 2 * MIN_TOKENS else spans[:-2]
        if len(ended) > len(done) and ended[: len(done)] == done and ended[len(done)].first_token >= n_taken:
            self.meter.add_steps(begun.tally, ended[len(done) :], take(ended[-1].end_token))

    def finish(self, trace: Row, request: Request, activations: Activations) -> bool:
        """Measure the rest of a trace. False if its steps are not those that were measured."""
        begun, n_taken = self.begun.pop(request.row, None), len(trace["token_ids"]) - len(activations.states)
        tally = begun.tally if begun and n_taken else Tally()
        split = split_response(self.lm, trace["token_ids"], self.mode, prompt=trace["prompt"])
        done, rest = split.alignment.spans[: len(tally.spans)], split.alignment.spans[len(tally.spans) :]
        if n_taken and not (done == tally.spans and rest and rest[0].first_token >= n_taken):
            return False
        self.meter.add(trace, split, activations, tally)
        return True
