"""What a detector can weigh of a whole trace, in named groups of features."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from sare_utils.analysis.detection import Cases
from sare_utils.beyond.evidence import LATE, MIDDLE, Evidence, NotMeasured
from sare_utils.beyond.numbers import numbers_in
from sare_utils.beyond.token_features import (
    answer_checks,
    confidence_at_answer,
    confidence_at_numbers,
    number_checks,
)
from sare_utils.columns import CONFIDENCE_COLUMNS
from sare_utils.store.comparing import Measured

# The groups, by their keys in a detector's file. A key's features never change.
PLAIN = ("length", "confidence")
GEOMETRY = ("energy beside length", "depth profile")
MEAN_STATES = ("mean state, middle", "mean state, late")
LAST_STEP_STATES = ("last step's state, middle", "last step's state, late")
LAST_TOKEN_STATES = ("last token's state, middle", "last token's state, late")
STEP_END_STATES = ("steps' last tokens' state, middle", "steps' last tokens' state, late")
TOKEN_CONFIDENCE, NUMBER_CHECKS = "confidence at numbers and answer", "number checks"
CONFIDENCES = [name for name in CONFIDENCE_COLUMNS if name != "neg_perplexity"]  # it repeats another


class Features(NamedTuple):
    """A (traces, features) matrix for each of some `groups`, with a row for each of `ids`."""

    ids: pd.Index
    groups: dict[str, np.ndarray]

    def of(self, ids: Iterable[object]) -> Features:
        rows = [self.ids.get_loc(trace) for trace in ids]
        return Features(self.ids[rows], {name: values[rows] for name, values in self.groups.items()})


def features_of(
    measured: Measured, groups: Iterable[str], cases: Cases | None = None, skip_missing: bool = False
) -> Features:
    """Those `groups` of features, for each trace that was `measured` and has a step, or for its `cases`.

    A group that needs what the traces were measured without is an error, unless `skip_missing` is set.
    """
    cases = cases or Cases(measured.traces, measured.steps, grader=None)
    evidence, found = Evidence(measured, cases.traces, cases.steps), {}
    for name in groups:
        try:
            found[name] = TRACE_GROUPS[name](cases, evidence) if len(cases.traces) else np.empty((0, 1))
        except NotMeasured:
            if not skip_missing:
                raise
    return Features(pd.Index(cases.traces["id"]), found)


def _first_mean_last(cases: Cases, values: np.ndarray) -> np.ndarray:
    """Of (steps, features) values: the first step's, the mean, and the last step's."""
    return np.array([np.hstack([own[0], own.mean(0), own[-1]]) for own in cases.by_trace(values)])


def _length(cases: Cases, _: Evidence) -> np.ndarray:
    return np.log1p(cases.traces[["n_tokens", "n_steps", "question_tokens"]].to_numpy(float))


def _confidence(cases: Cases, _: Evidence) -> np.ndarray:
    of_steps = cases.steps[CONFIDENCES].to_numpy(float)
    least = [own.min(0) for own in cases.by_trace(of_steps)]
    return np.column_stack(
        [cases.traces[CONFIDENCES].to_numpy(float), _first_mean_last(cases, of_steps), least]
    )


def _energy_beside_length(cases: Cases, _: Evidence) -> np.ndarray:
    """With the steps' lengths beside them, a linear model can take length out of the energies."""
    energies = cases.steps[["energy", "energy_debiased"]].to_numpy(float)
    return _first_mean_last(
        cases, np.column_stack([energies, np.log(cases.steps["n_tokens"].to_numpy(float))])
    )


def _depth_profile(cases: Cases, _: Evidence) -> np.ndarray:
    return _first_mean_last(cases, log_depth_profiles(cases.steps))


def log_depth_profiles(steps: pd.DataFrame) -> np.ndarray:
    return np.log(np.array(steps["depth_profile"].tolist()).clip(1e-7))


def _mean_state(depth: int, cases: Cases, evidence: Evidence) -> np.ndarray:
    return evidence.hidden_states("state", depth, cases.traces["id"], [0] * len(cases.traces))


def _of_last_step(column: str, depth: int, cases: Cases, evidence: Evidence) -> np.ndarray:
    last = [own[-1] for own in cases.by_trace(cases.steps["step"].to_numpy())]
    return evidence.hidden_states(column, depth, cases.traces["id"], last)


def _step_end_state(depth: int, cases: Cases, evidence: Evidence) -> np.ndarray:
    states = evidence.hidden_states("last_state", depth, cases.steps["id"], cases.steps["step"])
    return np.array([own.mean(0) for own in cases.by_trace(states)])


def _token_confidence(_: Cases, evidence: Evidence) -> np.ndarray:
    each = zip(evidence.tokens.values(), evidence.numbers.values(), strict=True)
    return np.array([[*confidence_at_numbers(*own), *confidence_at_answer(*own)] for own in each])


def _number_checks(cases: Cases, evidence: Evidence) -> np.ndarray:
    """They need only the text, so a run without tokens has them too."""
    rows = []
    for response, question in zip(cases.traces["response"], evidence.questions.values(), strict=True):
        numbers = numbers_in(response, question)
        rows.append([*number_checks(numbers, question), *answer_checks(numbers, response, question)])
    return np.array(rows, float)


TRACE_GROUPS: dict[str, Callable[[Cases, Evidence], np.ndarray]] = {
    PLAIN[0]: _length,
    PLAIN[1]: _confidence,
    GEOMETRY[0]: _energy_beside_length,
    GEOMETRY[1]: _depth_profile,
    MEAN_STATES[0]: partial(_mean_state, MIDDLE),
    MEAN_STATES[1]: partial(_mean_state, LATE),
    LAST_STEP_STATES[0]: partial(_of_last_step, "state", MIDDLE),
    LAST_STEP_STATES[1]: partial(_of_last_step, "state", LATE),
    LAST_TOKEN_STATES[0]: partial(_of_last_step, "last_state", MIDDLE),
    LAST_TOKEN_STATES[1]: partial(_of_last_step, "last_state", LATE),
    STEP_END_STATES[0]: partial(_step_end_state, MIDDLE),
    STEP_END_STATES[1]: partial(_step_end_state, LATE),
    TOKEN_CONFIDENCE: _token_confidence,
    NUMBER_CHECKS: _number_checks,
}
