"""A run's hidden states and tokens, lined up with its traces and steps, and read only when asked for."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from sare_utils.beyond.numbers import Number, numbers_in
from sare_utils.errors import SareError
from sare_utils.store.comparing import Measured

MIDDLE, LATE = 0, -1  # the two depths at which hidden states are kept
_HOW_TO_ADD = "`sare.add_energies(run)` reads a stored run again, and adds them."


class NotMeasured(SareError):
    """A group of features needs something that these traces were measured without."""


class Tokens(NamedTuple):
    """One response's tokens. `ends` are their offsets in `text`."""

    text: str
    ends: np.ndarray
    step: np.ndarray
    logprob: np.ndarray
    entropy: np.ndarray


class Evidence:
    """What a detector may read of some `traces` of a run or measurement, and of their `steps`."""

    def __init__(self, measured: Measured, traces: pd.DataFrame, steps: pd.DataFrame) -> None:
        self._measured, self.traces, self.steps = measured, traces, steps

    @cached_property
    def _pooled(self) -> tuple[pd.DataFrame, dict[tuple[object, int, int], int], list[int]]:
        pooled = self._measured.pooled
        ids, steps, layers = (pooled[name].tolist() for name in ("id", "step", "layer"))
        rows = {place: row for row, place in enumerate(zip(ids, steps, layers, strict=True))}
        return pooled, rows, sorted(set(layers))

    def hidden_states(
        self, column: str, depth: int, ids: Iterable[object], steps: Iterable[int]
    ) -> np.ndarray:
        """(rows, width), from the pooled table's `state` or `last_state`. Step 0 is the whole response."""
        pooled, rows, layers = self._pooled
        if column in pooled:
            wanted = [rows[trace, step, layers[depth]] for trace, step in zip(ids, steps, strict=True)]
            states = pooled[column].to_numpy()[wanted]
            if all(np.ndim(state) for state in states):
                return np.stack(states)
        raise NotMeasured(f"This needs the hidden states of the steps' last tokens. {_HOW_TO_ADD}")

    @cached_property
    def tokens(self) -> dict[object, Tokens]:
        """By id."""
        try:
            table = getattr(self._measured, "tokens", None)
        except SareError:
            table = None
        rows = {} if table is None else table.groupby("id", sort=False).indices
        if table is None or not all(trace in rows for trace in self.traces["id"].tolist()):
            raise NotMeasured(
                f"This needs the traces' tokens. Do not pass `tokens=False` to `measure`. {_HOW_TO_ADD}"
            )
        pieces, *numbers = (table[name].to_numpy() for name in ("token", "step", "logprob", "entropy"))
        found = {}
        for trace in self.traces["id"].tolist():
            own = pieces[rows[trace]]
            ends = np.cumsum([len(piece) for piece in own])
            found[trace] = Tokens("".join(own), ends, *(column[rows[trace]] for column in numbers))
        return found

    @cached_property
    def questions(self) -> dict[object, str]:
        """By id. A trace that came with only its prompt has an empty one."""
        given = self.traces.get("question", [""] * len(self.traces))
        texts = (question if isinstance(question, str) else "" for question in given)
        return dict(zip(self.traces["id"].tolist(), texts, strict=True))

    @cached_property
    def numbers(self) -> dict[object, list[Number]]:
        """By id, with their offsets in the text of `tokens`."""
        return {trace: numbers_in(own.text, self.questions[trace]) for trace, own in self.tokens.items()}


def question_key(question: object) -> str:
    """Copies of a benchmark differ in spacing and punctuation."""
    return "".join(filter(str.isalnum, str(question).casefold()))


def question_keys(traces: pd.DataFrame) -> pd.Series:
    """What tells the `traces`' questions apart across runs and files. With no question, the problem's id."""
    own = traces.get("problem_id", traces["id"]).astype(str)
    if "question" not in traces:
        return own
    keys = traces["question"].fillna("").map(question_key)
    return keys.where(keys != "", own)
