"""Split a response into steps, and find each step's tokens."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from sare_utils.errors import SareError
from sare_utils.settings import STEP_MODES
from sare_utils.text.response import read_response

MIN_TOKENS = 4  # debiased CKA needs four

_LINE_HEADER = (
    r"^[ \t]*(?:\#{1,6}[ \t]*|[-*>][ \t]+)?[*_]{0,3}step[ \t]*(\d{1,6})[ \t]*[*_]{0,3}(?::|\.(?!\d))"
)
_SENTENCE_HEADER = r"(?<=[.!?:][ \t])[*_]{0,3}(?-i:Step)[ \t]*(\d{1,6})[ \t]*[*_]{0,3}:"
_HEADER = re.compile(f"{_LINE_HEADER}|{_SENTENCE_HEADER}", re.IGNORECASE | re.MULTILINE)
_BREAKS = {"paragraphs": re.compile(r"\n(?:[ \t\r]*\n)+"), "lines": re.compile(r"\n(?:[ \t\r]*\n)*")}
_DISPLAY_MATHS = re.compile(
    r"\$\$.{1,4000}?\$\$|(?<!\\)\\\[.{1,4000}?\\\]|\\begin\{(\w+\*?)\}.{1,4000}?\\end\{\1\}", re.DOTALL
)
_ANSWER_LINE = re.compile(r"\n[^\n]*the final answer is", re.IGNORECASE)


class Step(NamedTuple):
    text: str
    start: int
    end: int


class Span(NamedTuple):
    """A step's characters and tokens, each as a half-open range."""

    start: int
    end: int
    first_token: int
    end_token: int

    @property
    def n_tokens(self) -> int:
        return self.end_token - self.first_token


class Alignment(NamedTuple):
    spans: list[Span]
    mode: str
    before_answer: int | None  # where the last step's tokens end without its final-answer line


def split_steps(text: str, mode: str = "auto", prompt: str = "") -> list[Step]:
    """The steps of a response, each running up to the next, so that `text[start:end] == step.text`.

    `auto` takes `Step N:` headers if they start at 1, else paragraphs, else lines. Text before the
    first header belongs to no step. Thinking text is split on its own.
    """
    return _split(text, mode, prompt)[0]


def _split(text: str, mode: str, prompt: str) -> tuple[list[Step], str]:
    if mode not in STEP_MODES:
        raise SareError(f"The step mode must be one of {', '.join(STEP_MODES)}, not {mode!r}.")
    steps, used = [], mode
    for start, end, thinking in read_response(text, prompt).parts:
        part = text[start:end]
        used, cuts = _cuts(part, "auto" if thinking and mode == "headers" else mode, thinking)
        # The paper's pattern ends on `$`, which stops before a closing newline.
        edges = [start + cut for cut in [*cuts, len(part.removesuffix("\n"))]]
        steps += [Step(text[a:b], a, b) for a, b in pairwise(edges)]
    return steps, used


def _cuts(text: str, mode: str, thinking: bool) -> tuple[str, list[int]]:
    """The mode used, and where each step starts."""
    headers: list[tuple[int, int]] = []
    for match in _HEADER.finditer(text):
        number = int(match[1] or match[2])
        # Inside a line, only the next number opens a step. Any other refers to one.
        if match[1] or number == (headers[-1][1] + 1 if headers else 1):
            headers.append((match.start(), number))
    numbered = bool(headers) and headers[0][1] == 1
    # Headers deep inside thinking text would drop all the thought before them.
    if mode == "headers" or (
        mode == "auto" and numbered and not (thinking and text[: headers[0][0]].strip())
    ):
        return "headers", [start for start, _ in headers]
    if mode == "auto":
        mode = "paragraphs" if len(_cuts_at_breaks(text, "paragraphs")) > 1 else "lines"
    return mode, _cuts_at_breaks(text, mode)


def _cuts_at_breaks(text: str, mode: str) -> list[int]:
    masked = _DISPLAY_MATHS.sub(lambda match: "x" * len(match[0]), text)
    first = len(text) - len(text.lstrip())
    edges = [first, *(match.end() for match in _BREAKS[mode].finditer(masked, first)), len(text)]
    # A rule or a lone bracket is no step.
    worded = [a for a, b in pairwise(edges) if any(character.isalnum() for character in text[a:b])]
    return [first, *worded[1:]]


def token_ends(ids: Sequence[int], decode: Callable[[list[int]], str]) -> list[int]:
    """Where each token ends in `decode(ids)`. Part of a character counts as that character.

    Tokenizers' own offsets do not exist for sampled ids, and are zero-width for some models.
    """
    ends: list[int] = []
    start = base = 0
    for stop in range(1, len(ids) + 1):
        text = decode(list(ids[start:stop]))
        whole = text.rstrip("\ufffd")
        ends.append(max(base + len(whole) + (whole != text), ends[-1] if ends else 0))
        # Decode only a short tail, from a token that is whole by itself.
        if stop - start > 4 and "\ufffd" not in (last := decode([ids[stop - 1]])) and text.endswith(last):
            start, base = stop - 1, base + len(text) - len(last)
    return ends


def align(
    text: str, ends: Sequence[int], mode: str, supplied: Sequence[str] | None = None, prompt: str = ""
) -> Alignment:
    """Steps with their tokens. A token belongs to the step that holds its last character."""
    steps, used = _split(text, mode, prompt) if supplied is None else (locate(text, supplied), "supplied")
    spans: list[Span] = []
    for step in steps:
        span = Span(step.start, step.end, bisect_right(ends, step.start), bisect_right(ends, step.end))
        if spans and supplied is None and min(span.n_tokens, spans[-1].n_tokens) < MIN_TOKENS:
            spans[-1] = spans[-1]._replace(end=span.end, end_token=span.end_token)
        else:
            spans.append(span)
    answer = _ANSWER_LINE.search(text, spans[-1].start, spans[-1].end) if spans else None
    before = answer and len(text[: answer.start()].rstrip())
    return Alignment(spans, used, bisect_right(ends, before) if before else None)


def locate(text: str, supplied: Sequence[str]) -> list[Step]:
    """Where each supplied step is, without the white space around it."""
    steps, end = [], 0
    for number, given in enumerate(supplied, 1):
        start = text.find(given.strip(), end)
        if start < 0:
            raise SareError(f"Step {number} is not in the response after the steps before it: {given[:60]!r}")
        end = start + len(given.strip())
        steps.append(Step(text[start:end], start, end))
    return steps
