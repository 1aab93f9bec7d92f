"""Find a response's answer: look in each of `PLACES` in turn, until the reader of its kind finds one."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from sare_utils.errors import SareError
from sare_utils.settings import KINDS
from sare_utils.text import markup, places
from sare_utils.text.markup import LONGEST_ANSWER, MOST_TRIES
from sare_utils.text.options import read_letter, read_yes_or_no
from sare_utils.text.quantities import read_maths, read_number
from sare_utils.text.response import read_response


class Place(NamedTuple):
    """Somewhere that an answer may be: its `lines`, best first, and the `kinds` that are looked for there.

    `is_stated` says that something marks those lines as the answer. Other lines are read more strictly.
    """

    lines: Callable[[str], Iterator[str]]
    is_stated: bool = True
    kinds: Sequence[str] = KINDS


PLACES = [
    Place(places.in_json),  # first, since its other fields hold the working
    Place(places.after_closing_phrase),
    Place(places.in_a_box),
    Place(places.in_a_tag),
    Place(places.after_a_label),
    Place(places.answer_given_first, is_stated=False),
    Place(places.sentences_with_numbers, is_stated=False, kinds=["number"]),
    Place(places.last_statement, is_stated=False),
    Place(places.first_statement, is_stated=False, kinds=["choice", "boolean"]),
]


def extract_answer(response: str, kind: str, choices: Sequence[str] = (), prompt: str = "") -> str | None:
    """The answer that `response` gives, or None. The other arguments are those of `grade`."""
    return find_answer(read_response(response, prompt).visible, kind, choices)


def has_final_answer(response: str, kind: str, choices: Sequence[str] = (), prompt: str = "") -> bool:
    """Whether `The final answer is` comes with an answer: the paper's test for a retry."""
    return closing_answer(read_response(response, prompt).visible, kind, choices) is not None


def final_line(response: str, prompt: str = "") -> str | None:
    """What follows the first `The final answer is` outside thinking, as written."""
    return next(places.after_closing_phrase(read_response(response, prompt).visible), None)


def find_answer(visible: str, kind: str, choices: Sequence[str] = ()) -> str | None:
    """The answer in a response's `visible` text, from the first place that holds one of this `kind`."""
    _check(kind)
    for place in PLACES:
        lines = place.lines(visible) if kind in place.kinds else []
        if answer := _first_answer(lines, kind, choices, place.is_stated):
            return answer
    return None


def closing_answer(visible: str, kind: str, choices: Sequence[str] = ()) -> str | None:
    """As `find_answer`, from the paper's closing phrase alone."""
    _check(kind)
    return _first_answer(places.after_closing_phrase(visible), kind, choices, is_stated=True)


def read_answer(line: str, kind: str, choices: Sequence[str] = (), is_stated: bool = True) -> str | None:
    """The answer of this `kind` in one `line`. `is_stated` says that something marks it as the answer."""
    boxed = next(places.boxed_lists(line), None)
    if boxed:
        line, is_stated = boxed.content, True
    else:
        line = places.without_boxes(line)  # they are empty, or were cut off
    if not boxed and kind in ("number", "math"):
        line = re.sub(r"!(?=[^\w$\\)}]*$| [A-Z])", ".", line)  # outside maths, it is no factorial
    if kind == "number":
        return read_number(line, is_stated)
    if kind == "math":
        return line if boxed and not re.search(r"\d [a-z]{3,}$", line) else read_maths(line, is_stated)
    if kind == "choice":
        return read_letter(line, is_stated, choices)
    if kind == "boolean":
        return read_yes_or_no(line, is_stated)
    return markup.plain(line) or None


def _first_answer(lines: Iterable[str], kind: str, choices: Sequence[str], is_stated: bool) -> str | None:
    different = dict.fromkeys(line[:LONGEST_ANSWER] for line in islice(lines, MOST_TRIES))
    return next(filter(None, (read_answer(line, kind, choices, is_stated) for line in different)), None)


def _check(kind: str) -> None:
    if kind not in KINDS:
        raise SareError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
