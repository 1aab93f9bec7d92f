"""What a detector can weigh of a single step, in named groups of features."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from sare_utils.beyond.evidence import LATE, MIDDLE, Evidence, NotMeasured
from sare_utils.beyond.feature_groups import CONFIDENCES, log_depth_profiles
from sare_utils.beyond.numbers import Number
from sare_utils.beyond.token_features import answer_checks, confidence_at_numbers, number_checks
from sare_utils.store.comparing import Measured

# The groups, by their keys in a detector's file. A key's features never change.
PLACE, CONFIDENCE, GEOMETRY = "Length and position", "Confidence", "Geometry"
MEAN_STATES = ("State, middle", "State, late")
LAST_TOKEN_STATES = ("Last token's state, middle", "Last token's state, late")
RELATIVE_STATES = ("State less the trace's, middle", "State less the trace's, late")
TOKEN_CONFIDENCE, NUMBER_CHECKS = "Confidence at numbers", "Number checks"


def step_features(
    measured: Measured, steps: pd.DataFrame, groups: Iterable[str], skip_missing: bool = False
) -> dict[str, np.ndarray]:
    """A (steps, features) matrix for each of the `groups`. `steps` are whole traces of what was `measured`.

    A group that needs what the traces were measured without is an error, unless `skip_missing` is set.
    """
    evidence, found = Evidence(measured, measured.traces[measured.traces["id"].isin(steps["id"])], steps), {}
    for name in groups:
        try:
            found[name] = STEP_GROUPS[name](evidence)
        except NotMeasured:
            if not skip_missing:
                raise
    return found


def _beside_the_traces_mean(evidence: Evidence, values: np.ndarray) -> np.ndarray:
    means = pd.DataFrame(values).groupby(evidence.steps["id"].to_numpy(), sort=False).transform("mean")
    return np.hstack([values, values - means.to_numpy()])


def _place(evidence: Evidence) -> np.ndarray:
    steps = evidence.steps
    number, count = (
        steps["step"].to_numpy(),
        steps.groupby("id", sort=False)["step"].transform("max").to_numpy(),
    )
    sizes = np.log1p(np.column_stack([steps["n_tokens"], number, count]))
    return np.column_stack([sizes, number / count, number == 1, number == count])


def _confidence(evidence: Evidence) -> np.ndarray:
    return _beside_the_traces_mean(evidence, evidence.steps[CONFIDENCES].to_numpy(float))


def _geometry(evidence: Evidence) -> np.ndarray:
    return np.hstack([evidence.steps[["energy", "energy_debiased"]], log_depth_profiles(evidence.steps)])


def _state(column: str, depth: int, evidence: Evidence) -> np.ndarray:
    return evidence.hidden_states(column, depth, evidence.steps["id"], evidence.steps["step"])


def _relative_state(depth: int, evidence: Evidence) -> np.ndarray:
    whole = evidence.hidden_states("state", depth, evidence.steps["id"], [0] * len(evidence.steps))
    return _state("state", depth, evidence) - whole


def _each_step(evidence: Evidence) -> Iterator[tuple[object, int]]:
    return zip(evidence.steps["id"].tolist(), evidence.steps["step"].tolist(), strict=True)


def _token_confidence(evidence: Evidence) -> np.ndarray:
    rows = [
        confidence_at_numbers(evidence.tokens[trace], evidence.numbers[trace], step)
        for trace, step in _each_step(evidence)
    ]
    return _beside_the_traces_mean(evidence, np.array(rows))


def _number_checks(evidence: Evidence) -> np.ndarray:
    """The step's own, and the whole response's: an odd answer says that some step is wrong."""
    of_trace = {}
    by_step: dict[tuple[object, int], list[Number]] = {}
    for trace, numbers in evidence.numbers.items():
        tokens = evidence.tokens[trace]
        of_trace[trace] = answer_checks(numbers, tokens.text, evidence.questions[trace])
        for number in numbers:
            step = int(tokens.step[np.searchsorted(tokens.ends, number.start, "right")])
            by_step.setdefault((trace, step), []).append(number)
    rows = [
        [*number_checks(by_step.get((trace, step), []), evidence.questions[trace]), *of_trace[trace]]
        for trace, step in _each_step(evidence)
    ]
    return np.array(rows, float)


STEP_GROUPS: dict[str, Callable[[Evidence], np.ndarray]] = {
    PLACE: _place,
    CONFIDENCE: _confidence,
    GEOMETRY: _geometry,
    MEAN_STATES[0]: partial(_state, "state", MIDDLE),
    MEAN_STATES[1]: partial(_state, "state", LATE),
    LAST_TOKEN_STATES[0]: partial(_state, "last_state", MIDDLE),
    LAST_TOKEN_STATES[1]: partial(_state, "last_state", LATE),
    RELATIVE_STATES[0]: partial(_relative_state, MIDDLE),
    RELATIVE_STATES[1]: partial(_relative_state, LATE),
    TOKEN_CONFIDENCE: _token_confidence,
    NUMBER_CHECKS: _number_checks,
}
