"""What `Detector.check` takes and gives, and how Jupyter shows it. A model's text stays text."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

import pandas as pd

from sare_utils.beyond.choosing import best_answers
from sare_utils.errors import SareError
from sare_utils.inputs.records import require_readable
from sare_utils.settings import InputSettings
from sare_utils.store.comparing import Measured

_MOST_SHOWN = 10
# Styles are inline, since Jupyter has no style sheet of ours. The classes keep MathJax off the text.
_BOX = (
    '<div class="tex2jax_ignore mathjax_ignore" '
    'style="border-left:4px solid #949494;padding-left:.5em;margin:.8em 0;max-width:60em">'
)
_TEXT = "flex:1;min-width:0;white-space:pre-wrap;overflow-wrap:anywhere;padding:.2em .4em"


@dataclass(frozen=True, repr=False)
class Checked:
    """A detector's opinion of one trace. One that it declines has `why_unscored`, and no chance or risks."""

    question: str
    response: str
    answer: str  # as the response gives it; empty if it gives none
    steps: list[str]
    p_wrong: float | None  # the chance that the answer is wrong
    why_unscored: str | None
    suspect_step: int | None  # from 1: the likeliest first wrong step, if the trace has one
    step_risks: list[float]  # each step's chance of being wrong, if those before it are right

    def __repr__(self) -> str:
        if self.p_wrong is None:
            return f"Checked(why_unscored={self.why_unscored!r})"
        suspect = f", suspect_step={self.suspect_step}" if self.suspect_step else ""
        return f"Checked(answer={self.answer!r}, p_wrong={self.p_wrong:.2f}{suspect})"

    def _repr_html_(self) -> str:
        rows = [_row(self.question, "font-weight:600")]
        if not self.step_risks:
            rows.append(_row(self.response))
        else:
            for number, (text, risk) in enumerate(zip(self.steps, self.step_risks, strict=True), 1):
                style, note = f"background:rgba(222,143,5,{0.6 * risk:.2f})", f"risk {risk:.0%}"
                if number == self.suspect_step:
                    style += ";outline:2px solid #d55e00;outline-offset:-2px"
                    note += "<br><b>suspect step</b>"
                rows.append(_row(text, style, note))
        return f"{_BOX}{''.join(rows)}{_row(self._verdict(), 'font-style:italic')}</div>"

    def _verdict(self) -> str:
        if self.p_wrong is None:
            return f"Not scored: {self.why_unscored}."
        answer = f"the answer, {self.answer}," if self.answer else "the answer"
        suspect = f" If it is, suspect step {self.suspect_step} first." if self.suspect_step else ""
        return f"The chance that {answer} is wrong is {self.p_wrong:.0%}.{suspect}"


def _row(text: str, style: str = "", note: str = "") -> str:
    return (
        f'<div style="display:flex;gap:.7em;margin:3px 0"><div style="{_TEXT};{style}">{escape(text.strip())}'
        f'</div><div style="flex:0 0 8em;font-size:.8em">{note}</div></div>'
    )


class CheckedTraces(list[Checked]):
    """A `Checked` for each trace, in the given order."""

    def __init__(self, checked: Sequence[Checked], assessed: pd.DataFrame) -> None:
        super().__init__(checked)
        self._assessed = assessed

    @property
    def table(self) -> pd.DataFrame:
        """A row for each trace."""
        return pd.DataFrame(map(asdict, self)).astype({"p_wrong": float, "suspect_step": "Int64"})

    @property
    def best_answers(self) -> pd.DataFrame:
        """A row for each question. Its `id` is the place of the chosen trace in this list."""
        return best_answers(self._assessed)

    def _repr_html_(self) -> str:
        more = f"<p>... and {len(self) - _MOST_SHOWN} more.</p>" if len(self) > _MOST_SHOWN else ""
        return "".join(each._repr_html_() for each in self[:_MOST_SHOWN]) + more


def traces_to_check(question: Iterable[str], response: Iterable[str], kind: str | None) -> pd.DataFrame:
    """A row for each response, as `load_traces` would read it from a file."""
    responses = _texts(response, "response")
    questions = [each.strip() for each in _texts(question, "question")]
    if isinstance(question, str):
        questions *= len(responses)
    if not responses or len(questions) != len(responses):
        raise SareError(
            f"There are {len(questions)} questions and {len(responses)} responses. Give one response or "
            "more, with a question for each or one for all."
        )
    if not all(questions):
        raise SareError(f"The question at index {questions.index('')} is empty.")
    return pd.DataFrame({"question": questions, "response": responses, "kind": InputSettings(kind=kind).kind})


def _texts(given: Any, name: str) -> list[str]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | dict | set | pd.DataFrame)
    texts = list(given) if is_list else [given]
    for place, text in enumerate(texts):
        what = f"The {name} at index {place}" if is_list else f"The {name}"
        if not isinstance(text, str):
            raise SareError(f"{what} must be text, not a {type(text).__name__}.")
        require_readable(what, {name: text})
    return texts


def checked_traces(measured: Measured, assessed: pd.DataFrame) -> CheckedTraces:
    steps = measured.steps.groupby("id")["text"].agg(list)
    checked = [
        Checked(
            question=row["question"],
            response=response,
            answer=row["answer"],
            steps=steps.get(row["id"], []),
            p_wrong=None if row["why_unscored"] else row["p_wrong"],
            why_unscored=row["why_unscored"] or None,
            suspect_step=None if pd.isna(row["suspect_step"]) else int(row["suspect_step"]),
            step_risks=row["step_risks"] if isinstance(row["step_risks"], list) else [],
        )
        for row, response in zip(assessed.to_dict("records"), measured.traces["response"], strict=True)
    ]
    return CheckedTraces(checked, assessed)
