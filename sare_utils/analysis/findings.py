"""What one run says of each of the paper's claims: a statistic and its control, in each way of testing it.

A chapter passes its own definition of a statistic, so that an edit there reaches the verdict.
A run that cannot say raises `CannotCompute`.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sare_utils.analysis import effect_sizes, paper_tables
from sare_utils.analysis.bootstrap import RESAMPLES, Bootstrap, cover_training, mean_draws, summarise
from sare_utils.analysis.energies import AS_DEFINED, RANKS, TREATMENTS
from sare_utils.analysis.methods import CONFIDENCES, Method
from sare_utils.analysis.ranking import FEW, Ranking, require_both_classes
from sare_utils.errors import CannotCompute


class Finding(NamedTuple):
    """Draws of a statistic and of its control, from the same resamples."""

    ours: np.ndarray
    control: np.ndarray


# By reading of the claim, and then by treatment of energy.
type Findings = dict[str, dict[str, Finding]]
ONLY_READING = ""
STAGES = {"by reasoning state": "state", "by position": "position"}


def _constant(value: float) -> np.ndarray:
    return np.full(1 + RESAMPLES, value)


def _require_traces(steps: pd.DataFrame) -> None:
    if (traces := steps["id"].nunique()) < 2 * FEW:
        raise CannotCompute(f"it needs {2 * FEW} measured traces, and has {traces}")


def _each_way(
    find: Callable[[Any, str], tuple[np.ndarray, np.ndarray]],
    readings: Mapping[str, Any],
    treatments: Iterable[str] = TREATMENTS,
) -> Findings:
    """`find(reading, treatment)` for each pair. A reading that the run is too small for is left out."""
    found = {}
    for name, reading in readings.items():
        with suppress(CannotCompute):
            own = {treatment: Finding(*find(reading, treatment)) for treatment in treatments}
            if all(np.isfinite(finding).all() for finding in own.values()):
                found[name] = own
    return found


def non_uniform(steps: pd.DataFrame, statistic: Callable[..., Any] = effect_sizes.share_between) -> Findings:
    _require_traces(steps)

    def find(by: str, column: str) -> Finding:
        chance = (steps[by].nunique() - 1) / (steps[column].count() - 1)
        return Finding(statistic(steps, column, by), _constant(chance))

    return _each_way(find, STAGES)


def phases(steps: pd.DataFrame, statistic: Callable[..., Any] = effect_sizes.jump_ratio) -> Findings:
    _require_traces(steps)
    change = steps.groupby("id")["state"].diff().dropna()
    if min((change == 0).sum(), (change != 0).sum()) < FEW:
        return {}
    return _each_way(lambda _, column: (statistic(steps, column), _constant(1)), {ONLY_READING: None})


def roles(guesses: pd.DataFrame) -> Findings:
    _require_traces(guesses)
    mean = Bootstrap(guesses).mean
    shares = (cover_training(mean(guesses[clue])) for clue in ("by_both", "by_count"))
    return {ONLY_READING: {AS_DEFINED: Finding(*shares)}}


def extremes(
    steps: pd.DataFrame, statistic: Callable[..., Any] = effect_sizes.extremes_at_the_ends
) -> Findings:
    def find(by: str, column: str) -> Finding:
        own = steps.dropna(subset=column)
        _require_traces(own[own.groupby("id")[by].transform("nunique") > 2])
        return statistic(steps, column, by)

    return _each_way(find, STAGES | {"by position": "step"})


def low_endings(steps: pd.DataFrame, statistic: Callable[..., Ranking] = effect_sizes.low_energy) -> Findings:
    def find(junction: pd.DataFrame, column: str) -> Finding:
        ranking = statistic(junction, column)
        require_both_classes(ranking.wrong, FEW)
        draws = ranking.draws(column)
        return Finding(draws, np.full_like(draws, 0.5))

    junctions = {"in the last step": effect_sizes.last_steps, "in late states": effect_sizes.late_states}
    return _each_way(find, {name: select(steps) for name, select in junctions.items()})


def model_ranges(
    steps: pd.DataFrame,
    others: Mapping[str, pd.DataFrame],
    statistic: Callable[..., Any] = effect_sizes.range_width,
) -> Findings:
    """`others` are other models' steps on the same dataset, by their titles. Ranks have no width."""
    _require_traces(steps)

    @cache
    def width(model: str | None, column: str) -> np.ndarray:
        own = steps if model is None else others[model]
        _require_traces(own)
        return statistic(own, column).clip(1e-12)

    @cache
    def shuffled(model: str, column: str) -> np.ndarray:
        return _constant(effect_sizes.shuffled_width_ratio(steps, others[model], column))

    def find(reading: tuple[str, int], column: str) -> Finding:
        model, power = reading
        return Finding((width(None, column) / width(model, column)) ** power, shuffled(model, column))

    sides = {"wider": 1, "narrower": -1}
    readings = {f"{side} than {model}": (model, power) for model in others for side, power in sides.items()}
    return _each_way(find, readings, [treatment for treatment in TREATMENTS if treatment != RANKS])


def scale(steps: pd.DataFrame) -> Findings:
    _require_traces(steps)
    least = min(low for low, _ in paper_tables.ENERGY_RANGES.values())
    return {ONLY_READING: {AS_DEFINED: Finding(Bootstrap(steps).mean(steps["energy"]), _constant(least))}}


def against_confidence(rankings: Mapping[str, Ranking]) -> Findings:
    """`rankings` are by treatment. Two scores that are both at chance would match, and show nothing."""
    require_both_classes(rankings[AS_DEFINED].wrong, FEW)
    found = {
        treatment: Finding(ranking.draws(Method.SARE_AND_COUNT), mean_draws(map(ranking.draws, CONFIDENCES)))
        for treatment, ranking in rankings.items()
    }
    if all(summarise(draws).low <= 0.5 for draws in found[AS_DEFINED]):
        return {}
    return {ONLY_READING: found}


def beyond_surface(rankings: Mapping[str, Ranking]) -> Findings:
    """`rankings` are by treatment."""
    require_both_classes(rankings[AS_DEFINED].wrong, FEW)
    found = {
        treatment: Finding(ranking.draws(Method.BASELINES_AND_SARE), ranking.draws(Method.BASELINES))
        for treatment, ranking in rankings.items()
    }
    return {ONLY_READING: found}
