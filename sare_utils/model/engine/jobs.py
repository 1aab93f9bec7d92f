"""What goes into an engine, and what comes out."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sare_utils.model.engine.sampling import Sampler


class Request(NamedTuple):
    """One attempt at one prompt."""

    row: int
    prompt: list[int]
    limit: int  # most new tokens
    stream: int  # 64 bits that decide every draw
    attempt: int = 1

    @property
    def length(self) -> int:
        return len(self.prompt) + self.limit


class Transcript(NamedTuple):
    """A prompt and the response to read after it."""

    row: int
    prompt: list[int]
    response: list[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)


class Activations(NamedTuple):
    """What the model computed over a response."""

    # (tokens, L + 2, d): the embedding, each block's output, and the final norm's. It lacks the first
    # tokens if `Decoding.on_partial` took them.
    states: Tensor
    confidence: Tensor  # (tokens, 4): confidence.SIGNALS


@dataclass
class Decoding:
    """Requests to complete. `on_finish` may add a retry to `queue`."""

    queue: deque[Request]
    sampler: Sampler
    stop_ids: frozenset[int]
    on_finish: Callable[[Request, list[int], Activations | None], None]  # no stop token is among the ids
    on_tokens: Callable[[int], None] = lambda count: None
    batch_size: int | None = None
    expected_tokens: int = 256  # of a response, until some have finished. It decides only how memory is used.
    keep_activations: bool = False  # hand them over, unless memory ran short
    on_prefill: Callable[[int], None] = lambda count: None  # prompt tokens that a pass has read
    # Called when memory for hidden states runs short, with the response so far, how many tokens' states
    # were taken before, and a function that takes those up to a given token.
    on_partial: Callable[[Request, list[int], int, Callable[[int], Tensor]], None] = lambda *_: None
