"""Compare a response's final answer with the gold: rightly, and as the paper does."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sare_utils.text import math_judge
from sare_utils.text.answers import (
    extract_answer,
    final_line,
    has_final_answer,
    number_value,
    read_answer,
    words,
)
from sare_utils.text.response import read_response

_SYMBOLS = str.maketrans(
    {"²": "^2", "³": "^3", "°": r"^\circ ", "∞": r"\infty ", "\u2212": "-", "\u222a": r"\cup "}
)


class Judgement(NamedTuple):
    """A response's `answer` ("" if none), the paper's test for a retry, and its verdicts."""

    answer: str
    has_closing_phrase: bool
    correct: bool | None
    correct_paper: bool | None


def judge(
    response: str,
    gold: object,
    kind: str,
    aliases: Sequence[str] = (),
    choices: Sequence[str] = (),
    prompt: str = "",
) -> Judgement:
    """All that grading says of a response. It takes what `grade` does; no `gold` gives no verdict."""
    visible = read_response(response, prompt).visible
    return Judgement(
        answer=extract_answer(visible, kind, choices) or "",
        has_closing_phrase=has_final_answer(visible, kind, choices),
        correct=None if gold is None else grade(visible, gold, kind, aliases, choices),
        correct_paper=None if gold is None else grade_as_published(visible, gold, kind),
    )


def grade(
    response: str,
    gold: object,
    kind: str,
    aliases: Sequence[str] = (),
    choices: Sequence[str] = (),
    prompt: str = "",
) -> bool:
    """Whether the response's final answer is `gold`.

    `kind` is "number", "math", "choice", "boolean" or "text". `aliases` are other right texts, and
    `choices` the options' texts, so that naming an option counts as giving its letter.
    """
    answer, gold = extract_answer(response, kind, choices, prompt), str(gold).strip()
    if answer is None:
        return False
    if kind == "text":
        return any(_same_text(answer, each) for each in [gold, *aliases])
    if kind == "math":
        return _same_maths(answer, gold)
    wanted = read_answer(gold, kind)
    if kind == "number" and wanted is not None:
        return number_value(answer) is not None and number_value(answer) == number_value(wanted)
    return answer == wanted


def _same_maths(answer: str, gold: str) -> bool:
    if answer.replace(" ", "").rstrip(".") == gold.replace(" ", "").rstrip("."):
        return True
    if re.fullmatch(r"-?[1-9]\d*", answer) and re.fullmatch(r"-?[1-9]\d*", gold):
        return False
    return math_judge.equivalent(_as_latex(gold), _as_latex(answer))


def _as_latex(maths: str) -> str:
    """Models also write maths in plain Unicode, which math-verify does not read."""
    maths = re.sub(r"√\s*(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|\w))", r"\\sqrt{\1\2\3}", maths)
    return re.sub(r"(?<![\\a-zA-Z])pi\b", r"\\pi", maths).translate(_SYMBOLS)


def _same_text(answer: str, gold: str) -> bool:
    said, wanted = words(answer), words(gold)
    if not wanted:
        return answer.strip(" .\"'[]").casefold() == gold.strip(" .\"'[]").casefold()
    if wanted in (["yes"], ["no"]):
        return read_answer(answer, "boolean") == read_answer(gold, "boolean")
    if (joined := "".join(wanted)).isalpha() and joined == "".join(said):  # "ice cream" is "ice-cream"
        return True
    for at in range(len(said) - len(wanted) + 1):
        if said[at : at + len(wanted)] == wanted:
            before, after = said[:at], said[at + len(wanted) :]
            return "or" not in before + after and before[-1:] != ["not"]
    return False


def grade_as_published(response: str, gold: object, kind: str, prompt: str = "") -> bool:
    """The grader of the paper's A.3: floats; letters and truth values; text, then a substring."""
    line, gold = final_line(response, prompt), str(gold)
    if line is None:
        return False
    if kind in ("number", "math"):
        return _as_float(line) is not None and _as_float(line) == _as_float(gold)
    if kind == "text":
        return " ".join(words(gold)) in " ".join(words(line))
    return read_answer(line, kind) == read_answer(gold, kind)


def _as_float(text: str) -> float | None:
    try:
        return float(re.sub(r"[$€£,%*!'\"{}\[\]\\]", "", text).strip().rstrip("."))
    except ValueError:
        return None
