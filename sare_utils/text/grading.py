"""Compare a response's final answer with the gold: rightly, and as the paper does."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from sare_utils.text import math_judge
from sare_utils.text.answers import closing_answer, find_answer, read_answer
from sare_utils.text.free_text import same_text
from sare_utils.text.markup import LONGEST_ANSWER, with_plain_dashes, without_delimiters
from sare_utils.text.numerals import bare_number, in_plain_digits, number_value
from sare_utils.text.places import after_closing_phrase
from sare_utils.text.quantities import FUNCTIONS
from sare_utils.text.response import read_response

_SYMBOLS = {
    "°": r"^\circ ",
    "∞": r"\infty ",
    "\u222a": r"\cup ",
    "\xd7": r"\times ",
    "·": r"\cdot ",
    "÷": "/",
}
_SYMBOLS |= {"±": r"\pm ", "≤": r"\le ", "≥": r"\ge "}
_BRACKETED = r"\(((?:[^()]|\([^()]*\))*)\)"
_LETTER = re.compile(r"[A-Za-j][.)]?|\([A-Za-z]\)(?: [^()]+)?|\[[A-Z]\]|[A-Z]\) .+")
_LATEX = re.compile(r"\\[a-z]{2}|[\^√π∞]|\d_[\d{]|^\$.+\$$")
_PLAIN_MATHS = re.compile(rf"(?:[-+*/=<>()\[\]{{}}\d.,! ²³]|{FUNCTIONS}|[a-z](?![a-z]))++")
_ARITHMETIC = re.compile(
    r"(?:[\d\s.,+*/^!(){}\[\]-]|\\(?:[dt]?frac|sqrt|times|cdot|div|left|right|binom|log_?))+"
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
    answer = find_answer(visible, kind, choices)
    return Judgement(
        answer=answer or "",
        has_closing_phrase=closing_answer(visible, kind, choices) is not None,
        correct=None if gold is None else _is_right(answer, str(gold), kind, aliases),
        correct_paper=None if gold is None else _is_right_as_published(visible, str(gold), kind),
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

    `kind` is "number", "math", "choice", "boolean" or "text". `aliases` are other right answers, and
    `choices` the options' texts, so that naming an option counts as giving its letter. `prompt` is the
    exact text before the response, which matters if it opens the model's thinking.
    """
    answer = find_answer(read_response(response, prompt).visible, kind, choices)
    return _is_right(answer, str(gold), kind, aliases)


def grade_as_published(response: str, gold: object, kind: str, prompt: str = "") -> bool:
    """The grader of the paper's A.3: floats; letters and truth values; text, then a substring."""
    return _is_right_as_published(read_response(response, prompt).visible, str(gold), kind)


def kind_of_gold(gold: str) -> str:
    """The kind of answer that `gold` is, by its own form alone."""
    if _LETTER.fullmatch(gold):
        return "choice"
    if gold.lower().rstrip(".") in ("yes", "no", "true", "false"):
        return "boolean"
    if _LATEX.search(gold):
        return "math"
    if number_value(bare_number(gold)) is not None:
        return "number"
    is_a_date_or_range = re.fullmatch(r"\d+(?:(?: ?- ?\d+)+|(?:[/.]\d+){2,}|'?s|m)", with_plain_dashes(gold))
    return "math" if _PLAIN_MATHS.fullmatch(with_plain_dashes(gold)) and not is_a_date_or_range else "text"


def _is_right(answer: str | None, gold: str, kind: str, aliases: Sequence[str]) -> bool:
    if answer is None:
        return False
    if _same(answer, gold.strip(), kind, is_alias=False):
        return True
    return any(_same(answer, alias.strip(), kind, is_alias=True) for alias in aliases)


def _same(answer: str, gold: str, kind: str, is_alias: bool) -> bool:
    if kind == "text":
        # A question that asks for words may still have a letter, a yes or a formula as its answer.
        own_kind = kind_of_gold(gold)
        if own_kind in ("choice", "boolean") or (own_kind == "math" and _LATEX.search(gold)):
            said = read_answer(answer, own_kind)
            return said is not None and _same(said, gold, own_kind, is_alias)
        return same_text(answer, gold, is_alias)
    if kind == "math":
        return _same_maths(answer, gold)
    wanted = read_answer(gold, kind)
    if kind == "number" and wanted is not None:
        return _same_number(answer, wanted)
    return answer == wanted


def _same_number(answer: str, gold: str) -> bool:
    said, wanted = number_value(answer), number_value(gold)
    if said is not None and wanted is not None:
        return said == wanted
    is_a_range = re.fullmatch(r"[\d.]+-[\d.]+", answer)
    can_be_worked_out = _ARITHMETIC.fullmatch(_as_latex(answer)) and ", " not in answer and not is_a_range
    return bool(can_be_worked_out or wanted is None) and _same_maths(answer, gold)


def _same_maths(answer: str, gold: str) -> bool:
    if answer.replace(" ", "").rstrip(".") == gold.replace(" ", "").rstrip("."):
        return True
    said, wanted = number_value(answer), number_value(gold)
    # math-verify is slow, so it gets only what needs it. It decides near misses, as 0.333333 for 1/3.
    if (
        said is not None
        and wanted is not None
        and (said == wanted or abs(said - wanted) * 1000 > abs(wanted))
    ):
        return said == wanted
    is_looping = len(answer) > 200 + 3 * len(gold)
    return not is_looping and math_judge.equivalent(_as_latex(gold), _as_latex(answer))


def _as_latex(maths: str) -> str:
    """Models also write maths in Unicode, or as a program would, and math-verify reads neither."""
    maths = without_delimiters(in_plain_digits(maths)).replace("$", "").replace("**", "^")
    maths = re.sub(r"(?<=\d)[eE]([+-]?\d+)\b(?<!\de[+-]\d)", r"\\times10^{\1}", maths)
    maths = re.sub(r"(?<=\d) x (?=\d)", r"\\times ", maths)
    maths = re.sub(rf"(?<![\\a-zA-Z{{])({FUNCTIONS})(?![a-zA-Z])", r"\\\1", maths.replace("√", "\\sqrt "))
    maths = re.sub(rf"\\abs *{_BRACKETED}", r"|\1|", maths).replace("\\cbrt", "\\sqrt[3]")
    for _ in range(2):  # once more, for a root or a power inside another
        maths = re.sub(rf"(\\sqrt(?:\[3\])?|\^) *(?:{_BRACKETED}|(-?\d+(?:\.\d+)?))", _braced, maths)
    return maths.translate(str.maketrans(_SYMBOLS))


def _braced(match: re.Match[str]) -> str:
    return f"{match[1]}{{{match[2] or match[3]}}}"


def _is_right_as_published(visible: str, gold: str, kind: str) -> bool:
    line = next(after_closing_phrase(visible), None)
    if line is None:
        return False
    if kind in ("number", "math"):
        return _as_float(line) is not None and _as_float(line) == _as_float(gold)
    if kind == "text":
        return _normalised(gold) in _normalised(line)
    return read_answer(line[:LONGEST_ANSWER], kind) == read_answer(gold, kind)


def _as_float(text: str) -> float | None:
    try:
        return float(re.sub(r"[$€£,%*!'\"{}\[\]\\]", "", text).strip().rstrip("."))
    except ValueError:
        return None


def _normalised(text: str) -> str:
    """SQuAD's normalisation: lower case, with no punctuation, articles or accents. -3.5 is not 35."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    text = unicodedata.normalize("NFC", text).casefold()
    text = re.sub(r"(?<!\d)\.|\.(?!\d)|(?<=\S)-|-(?!\d)|[^\w\s.-]|_", "", text)
    return " ".join(word for word in text.split() if word not in ("a", "an", "the"))
