"""What no mean over tokens shows: how sure the model was of each number, and whether the numbers add up."""

import re
from collections.abc import Sequence

import numpy as np

from sare_utils.beyond.evidence import Tokens
from sare_utils.beyond.numbers import Number, is_among, values_in
from sare_utils.text.answers import final_line

_OPERATOR = re.compile(r"(?<=[\d)a-z]) ?([-+*/\xd7÷]|\\times|\\div) ?[\\$(]{0,2}\d")
_FLOOR = 0.01  # nats; on a logarithmic scale, near certainty would otherwise drown the rest


def confidence_at_numbers(tokens: Tokens, numbers: Sequence[Number], step: int | None = None) -> list[float]:
    """Surprise and entropy at each kind of number, at operators and at all tokens: of a `step`, or of all."""
    within = np.full(len(tokens.step), True) if step is None else tokens.step == step
    kinds = [
        [(n.start, n.end) for n in numbers],
        [(n.start, n.end) for n in numbers if n.is_result],
        [(n.start, n.end) for n in numbers if n.is_first_mention and not n.is_result],
        [found.span(1) for found in _OPERATOR.finditer(tokens.text)],
    ]
    places = [within & _covering(tokens, spans) for spans in kinds]
    return [value for where in [*places, within] for value in _doubt(tokens, where)]


def confidence_at_answer(tokens: Tokens, numbers: Sequence[Number]) -> list[float]:
    """At the final answer, and where the response first reached it, since the last line often just copies."""
    final = first = [(number.start, number.end) for number in numbers[-1:]]
    if numbers:
        first = [next((n.start, n.end) for n in numbers if n.value == numbers[-1].value)]
    if (line := (final_line(tokens.text) or "").strip()) and (at := tokens.text.rfind(line)) >= 0:
        final = [(at, at + len(line))]
    return [value for spans in (final, first) for value in _doubt(tokens, _covering(tokens, spans))]


def _covering(tokens: Tokens, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    covered = np.zeros(len(tokens.ends), bool)
    for first, last in np.searchsorted(tokens.ends, np.reshape(spans, (-1, 2)) - [0, 1], "right").tolist():
        covered[first : last + 1] = True
    return covered


def _doubt(tokens: Tokens, where: np.ndarray) -> list[float]:
    """The greatest and the mean surprise and entropy. With no such token there is no doubt."""
    doubts = np.array([-tokens.logprob[where], tokens.entropy[where]], float).clip(0, 100)
    summary = [*doubts.max(1, initial=0), *doubts.sum(1) / max(1, where.sum())]
    return np.log(_FLOOR + np.array(summary)).tolist()


def number_checks(numbers: Sequence[Number], question: str) -> list[float]:
    """Of a step's or a response's `numbers`: counts of what a careful reader would query.

    With no `question`, nobody can say which numbers are new.
    """
    new = [number for number in numbers if number.is_first_mention and not number.is_given]
    of_new = [len(new), sum(not n.is_result for n in new), sum(not n.value.is_integer() for n in new)]
    results = [number for number in numbers if number.is_result]
    of_results = [
        len(results),
        sum(not number.is_used_later for number in results),
        sum(number.is_miscalculated for number in results),
        sum(number.is_negative for number in results),
    ]
    return np.log1p([*(of_new if question else [np.nan] * 3), *of_results]).tolist()


def answer_checks(numbers: Sequence[Number], response: str, question: str) -> list[float]:
    """Whether the `response` used what the `question` gave, and the form of the last of its `numbers`."""
    given, used = values_in(question), values_in(response)
    unused = sum(not is_among(value, used) for value in given)
    of_question = (
        [np.log1p(len(given)), unused > 0, unused / max(1, len(given))] if question else [np.nan] * 3
    )
    if not numbers:
        return [*of_question, *[np.nan] * 6]
    last = numbers[-1]
    form = [last.value.is_integer(), last.value % 5 == 0, last.value == 0, np.log1p(last.value)]
    return [*of_question, *form, last.is_given if question else np.nan, last.is_first_mention]
