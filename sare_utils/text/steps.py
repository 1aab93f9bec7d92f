"""Split a response into steps, and find each step's tokens."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from sare_utils.errors import SareError
from sare_utils.settings import STEP_MODES
from sare_utils.text.markup import DISPLAY_MATHS
from sare_utils.text.response import read_response

MIN_TOKENS = 4  # debiased CKA needs four

_LINE_HEADER = (
    r"^[ \t]*+(?:\#{1,6}[ \t]*+|[-*>][ \t]++)?[*_]{0,3}step[ \t]*+(\d{1,6})[ \t]*+[*_]{0,3}(?::|\.(?!\d))"
)
_SENTENCE_HEADER = r"(?<=[.!?:][ \t])[*_]{0,3}(?-i:Step)[ \t]*(\d{1,6})[ \t]*[*_]{0,3}:"
_HEADER = re.compile(f"{_LINE_HEADER}|{_SENTENCE_HEADER}", re.IGNORECASE | re.MULTILINE)
# "Step 1 - Pens", "Step 1)", or "Step 1" alone on its line.
_LOOSE_HEADER = re.compile(
    r"^[ \t]*+(?:\#{1,6}[ \t]*+|[-*>][ \t]++)?[*_\[]{0,3}step[ \t#]*+(\d{1,6})[ \t*_]*+"
    r"(?:[-\u2013\u2014:.()\]]|\r?$)",
    re.IGNORECASE | re.MULTILINE,
)
_BREAKS = {"paragraphs": re.compile(r"\n(?:[ \t\r]*+\n)++"), "lines": re.compile(r"\n(?:[ \t\r]*+\n)*+")}
_LIST_ITEM = re.compile(
    r"^([ \t]*+)(?:[-*+•\u2013]|[*_]{0,2}(?:\(?(?:\d{1,3}|[a-zA-Z]|[ivx]{2,4})\)|\d{1,3}\.)[*_]{0,2}|\#{1,6})"
    r"[ \t]+\S",
    re.MULTILINE,
)
_CODE_BLOCK = re.compile(
    r"(?P<fence>```(?<!````)`{0,6}+|~~~(?<![^\n]~~~))(?:.*?(?P=fence)|(?:[\w+-]{0,20}\r?\n.*))",
    re.DOTALL,
)
_PLEASANTRY = re.compile(r"\s*+(?:[^\s\d]++(?: [^\s\d]++)?|[^\n\d]{0,80}(?::|step.by.step\W?)\**)?\s*+")
_WORDED = re.compile(r"[^\W_]")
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

    `mode` "auto" takes `Step N:` headers if they start at 1, else paragraphs and list items, else lines.
    Only tags, and a pleasantry before the first header, belong to no step. "headers" is the paper's rule,
    and leaves out all that comes before the first. Thinking is split on its own. `prompt` is the exact text
    before the response, which matters if it opens the thinking.
    """
    return _split(text, mode, prompt)[0]


def _split(text: str, mode: str, prompt: str) -> tuple[list[Step], str]:
    if mode not in STEP_MODES:
        raise SareError(f"The step mode must be one of {', '.join(STEP_MODES)}, not {mode!r}.")
    steps, used = [], mode
    cuts_of = cache(_cuts)  # a model that loops repeats a part
    for start, end, is_thinking in read_response(text, prompt).parts:
        part = text[start:end]
        used, cuts = cuts_of(part, "auto" if is_thinking and mode == "headers" else mode, is_thinking)
        # The paper's pattern ends on `$`, which stops before a closing newline.
        for a, b in pairwise([*cuts, len(part.removesuffix("\n"))]):
            steps.append(Step(part[a:b], start + a, start + b))
    return steps, used


def _cuts(text: str, mode: str, is_thinking: bool) -> tuple[str, list[int]]:
    """The mode used, and where each step starts."""
    if mode in _BREAKS:
        return mode, _cuts_at_breaks(_masked(text), mode)
    without_code = _without_code(text)
    headers = _headers(without_code, _HEADER)
    if mode == "headers":
        return mode, list(headers)
    if next(iter(headers.values()), None) != 1:
        headers = _headers(without_code, _LOOSE_HEADER)
    if next(iter(headers.values()), None) == 1:
        before = text[: min(headers)]
        if not before.strip() or (not is_thinking and _PLEASANTRY.fullmatch(before)):
            return "headers", list(headers)
        # Thinking that numbers a few steps half-way goes on without them.
        if not is_thinking:
            return "headers", [*_cuts_without_headers(before)[1], *headers]
    return _cuts_without_headers(text)


def _headers(text: str, pattern: re.Pattern[str]) -> dict[int, int]:
    """Where each header starts, and its number."""
    headers, last = {}, 0
    for match in pattern.finditer(text):
        number = int(match[1] or match[2])
        # Inside a line, only the next number opens a step. Any other refers to one.
        if match[1] or number == last + 1:
            headers[match.start()] = last = number
    return headers


def _cuts_without_headers(text: str) -> tuple[str, list[int]]:
    masked = _masked(text)
    paragraphs = _BREAKS["paragraphs"].split(masked.strip(), maxsplit=3)
    # A step on each line, with an opening or the answer set apart.
    line_counts = sorted(paragraph.count("\n") + 1 for paragraph in paragraphs)
    is_one_block = len(paragraphs) <= 3 and line_counts[-1] >= 3 and set(line_counts[:-1]) <= {1}
    if len(paragraphs) > 1 and (not is_one_block or _LIST_ITEM.search(masked)):
        cuts = _cuts_at_breaks(masked, "paragraphs")
        if len(cuts) > 1:
            return "paragraphs", cuts
    return "lines", _cuts_at_breaks(masked, "lines")


def _cuts_at_breaks(masked: str, mode: str) -> list[int]:
    first = len(masked) - len(masked.lstrip())
    edges = [first, *(match.end() for match in _BREAKS[mode].finditer(masked, first)), len(masked)]
    if mode == "paragraphs":
        edges = sorted({*edges, *(max(first, item) for item in _list_items(masked, edges))})
    # A rule or a lone bracket is no step.
    worded = [a for a, b in pairwise(edges) if _WORDED.search(masked, a, b)]
    return [first, *worded[1:]]


def _list_items(text: str, paragraph_starts: list[int]) -> Iterator[int]:
    """Where each item starts. One that is indented under another, in the same paragraph, stays with it."""
    paragraph_end = outer_indent = 0
    for item in _LIST_ITEM.finditer(text):
        is_first = item.start() >= paragraph_end
        if is_first:
            paragraph_end = paragraph_starts[bisect_right(paragraph_starts, item.end() - 1)]
        if is_first or len(item[1]) <= outer_indent + 1:
            outer_indent = len(item[1])
            yield item.start()


def _masked(text: str) -> str:
    """`text` with letters in place of code blocks and display maths, so that nothing cuts them."""
    return DISPLAY_MATHS.sub(_as_letters, _CODE_BLOCK.sub(_as_letters, text))


def _without_code(text: str) -> str:
    """`text` with letters in place of code blocks, whose comments often look like headers."""
    if not text.lstrip().startswith("Step 1:"):
        return _CODE_BLOCK.sub(_as_letters, text)
    # In the paper's format a plain header always counts, so that a stray fence cannot swallow steps.
    return _CODE_BLOCK.sub(lambda code: code[0] if "\nStep " in code[0] else _as_letters(code), text)


def _as_letters(match: re.Match[str]) -> str:
    return "x" * len(match[0])


def token_ends(ids: Sequence[int], decode: Callable[[list[int]], str]) -> list[int]:
    """Where each token ends in `decode(ids)`. Part of a character counts as that character.

    Tokenizers' own offsets do not exist for sampled ids, and are zero-width for some models.
    """
    alone = {token: decode([token]) for token in set(ids)}
    pieces = [alone[token] for token in ids]
    joined = "".join(pieces)
    if "\ufffd" not in joined and joined == decode(list(ids)):
        return list(accumulate(map(len, pieces)))
    return _token_ends_in_context(ids, decode)


def _token_ends_in_context(ids: Sequence[int], decode: Callable[[list[int]], str]) -> list[int]:
    """For tokens that read otherwise alone: parts of a character, or a word that loses its leading space."""
    ends: list[int] = []
    start = base = last_whole = 0
    for stop in range(1, len(ids) + 1):
        text = decode(list(ids[start:stop]))
        whole = text.rstrip("\ufffd")
        ends.append(max(base + len(whole) + (whole != text), ends[-1] if ends else 0))
        # Decode only a short tail, from where a character starts. Bytes that never make one are cut anywhere.
        if (whole == text and stop - start > 4) or stop - start > 64:
            start = max(last_whole, stop - 16)
            base += len(text) - len(decode(list(ids[start:stop])))
        if whole == text:
            last_whole = stop
    return ends


def align(
    text: str, ends: Sequence[int], mode: str, supplied: Sequence[str] | None = None, prompt: str = ""
) -> Alignment:
    """Steps with their tokens. A token belongs to the step that holds its last character.

    `ends` comes from `token_ends`, and `supplied` steps replace splitting. The rest is as in `split_steps`.
    """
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
