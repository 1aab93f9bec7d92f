"""The numbers in a response: where each came from, whether it is used, and whether its sum is right."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from sare_utils.text.numerals import with_words_as_digits

_NUMBER = re.compile(r"(?<![\d.])(?:\d{1,15}(?:,\d{3}){0,4}(?:\.\d{1,15})?|\.\d{1,15})(?!\d)")
_STEP_LABEL = re.compile(r"\bStep \d+|^[ *#]{0,4}\d{1,2}[.)] ", re.IGNORECASE | re.MULTILINE)
_AFTER_EQUALS = re.compile(r"(?:=|\\approx|≈)(?:[ \\$€£*({]|boxed){0,8}(-?)[\\$€£]{0,2}$")
_GOES_ON = re.compile(
    r"%?(?: [a-z]+)? ?(?:[-+*/^x\xd7÷] ?[\\$(]{0,2}[\d.]|\\times|\\div|\\cdot)|[a-zA-Z]\b|\("
)
_IN_PLAIN_SIGNS = [
    (re.compile(r"\\text\{[^{}]*\}|\\left|\\right|\\[()\[\],! ]|\\?[$€£]|(?<=\d),(?=\d{3})"), ""),
    (re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}"), r"((\1)/(\2))"),
    (re.compile(r"\\times|\\cdot|[\xd7·]|(?<=\d )x(?= \d)"), "*"),
    (re.compile(r"\\div|÷"), "/"),
    (re.compile(r"(?<=\d)(?: [a-z]{2,}(?:/[a-z]+)?){1,3}(?= [-+*/] | ?$)"), ""),  # units
]
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_LONGEST_SUM = 120  # characters


class Number(NamedTuple):
    start: int
    end: int
    value: float  # without its sign
    is_first_mention: bool  # in the response
    is_given: bool  # by the question
    is_result: bool  # it follows an equals sign, and starts no further sum
    is_negative: bool  # of a result
    is_miscalculated: bool  # the plain arithmetic before its equals sign gives something else
    is_used_later: bool


def values_in(text: str) -> set[float]:
    """Of the numbers that a `text` gives in digits or in words."""
    return {_value(found[0]) for found in _NUMBER.finditer(with_words_as_digits(_without_labels(text)))}


def is_among(value: float, values: set[float]) -> bool:
    """A percentage and its decimal are one number."""
    return any(round(value * factor, 9) in values for factor in (1, 100, 0.01))


def numbers_in(response: str, question: str) -> list[Number]:
    """Each number that a `response` to a `question` writes in digits, but for the labels of its steps."""
    matches, given = list(_NUMBER.finditer(_without_labels(response))), values_in(question)
    values = [_value(match[0]) for match in matches]
    last_mention = {value: place for place, value in enumerate(values)}
    numbers, seen = [], set()
    for place, (match, value) in enumerate(zip(matches, values, strict=True)):
        before = response[max(0, match.start() - _LONGEST_SUM) : match.start()]
        equals = None if _GOES_ON.match(response, match.end()) else _AFTER_EQUALS.search(before)
        worked_out = _worked_out(before[: equals.start()]) if equals else None
        numbers.append(
            Number(
                start=match.start(),
                end=match.end(),
                value=value,
                is_first_mention=value not in seen,
                is_given=is_among(value, given),
                is_result=bool(equals),
                is_negative=bool(equals and equals[1]),
                is_miscalculated=worked_out is not None and not _rounds_to(abs(worked_out), match[0]),
                is_used_later=last_mention[value] > place,
            )
        )
        seen.add(value)
    return numbers


def _without_labels(text: str) -> str:
    return _STEP_LABEL.sub(lambda label: " " * len(label[0]), text)


def _value(digits: str) -> float:
    return round(float(digits.replace(",", "")), 9)


def _rounds_to(exact: float, written: str) -> bool:
    """Up or down, at the last digit written. It may also be written as a percentage."""
    unit = 10.0 ** -len(written.partition(".")[2])
    return any(abs(exact * factor - _value(written)) < unit * 0.999 for factor in (1, 100))


def _worked_out(text: str) -> float | None:
    """The value of the arithmetic that ends a `text`. None if there is none, or it holds an unknown."""
    for pattern, plain in _IN_PLAIN_SIGNS:
        text = pattern.sub(plain, text)
    prose = text.rstrip("0123456789.+-*/() ")
    arithmetic = text[len(prose) :]
    if re.search(r"(?:\b[a-zA-Z]|\d[a-zA-Z]+|[%^{}_])$", prose):
        return None
    try:
        tree = ast.parse(re.sub(r"^\.? +", "", arithmetic), mode="eval").body
        value = _evaluated(tree) if isinstance(tree, ast.BinOp) else math.nan
    except SyntaxError, ZeroDivisionError:
        return None
    return value if math.isfinite(value) else None


def _evaluated(node: ast.expr) -> float:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return float(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluated(node.left), _evaluated(node.right))
    return math.nan
