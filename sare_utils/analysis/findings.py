"""What one run says of each of the paper's claims: a statistic, and its control.

A chapter passes its own definition of a statistic, so that an edit there reaches the verdict.
A run that cannot say raises `CannotCompute`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from sare_utils.analysis import effect_sizes
from sare_utils.analysis.bootstrap import RESAMPLES, Bootstrap, mean_draws
from sare_utils.analysis.methods import CONFIDENCES, Method
from sare_utils.analysis.paper_protocol import Split
from sare_utils.analysis.ranking import FEW, Ranking, require_both_classes
from sare_utils.errors import CannotCompute
from sare_utils.store.comparing import by_model
from sare_utils.store.run import Run

Statistic = Callable[[pd.DataFrame, str], np.ndarray]  # steps and one of their columns, to draws


class Finding(NamedTuple):
    """Draws of a statistic, of its control, and of the statistic once step length is taken out."""

    ours: np.ndarray
    control: np.ndarray
    beyond_length: np.ndarray | None = None


def _constant(value: float) -> np.ndarray:
    return np.full(1 + RESAMPLES, value)


def _require_traces(steps: pd.DataFrame) -> None:
    if (traces := steps["id"].nunique()) < 2 * FEW:
        raise CannotCompute(f"it needs {2 * FEW} measured traces, and has {traces}")


def non_uniform(steps: pd.DataFrame, statistic: Statistic = effect_sizes.share_between_states) -> Finding:
    _require_traces(steps)
    chance = (steps["state"].nunique() - 1) / (len(steps) - 1)
    return Finding(statistic(steps, "energy"), _constant(chance), statistic(steps, "energy_beyond_length"))


def extremes(steps: pd.DataFrame, statistic: Statistic = effect_sizes.extremes_at_the_ends) -> Finding:
    _require_traces(steps)
    if steps["state"].nunique() < 3:
        raise CannotCompute("it needs three states")
    chance = effect_sizes.extremes_by_chance(steps)
    return Finding(statistic(steps, "energy"), _constant(chance), statistic(steps, "energy_beyond_length"))


def low_endings(
    steps: pd.DataFrame, statistic: Callable[[pd.DataFrame, list[str]], Ranking] = effect_sizes.low_endings
) -> Finding:
    ranking = statistic(steps, ["energy", "energy_beyond_length"])
    require_both_classes(ranking.wrong, FEW)
    return Finding(ranking.draws("energy"), _constant(0.5), ranking.draws("energy_beyond_length"))


def mean_energy(steps: pd.DataFrame) -> Finding:
    """It has no control by itself: `between_models` makes one from several runs."""
    _require_traces(steps)
    return Finding(Bootstrap(steps).mean(steps["energy"]), _constant(np.nan))


def roles(guesses: pd.DataFrame) -> Finding:
    _require_traces(guesses)
    mean = Bootstrap(guesses).mean
    return Finding(mean(guesses["by_words"]), mean(guesses["by_count"]))


def against_confidence(ranking: Ranking) -> Finding:
    require_both_classes(ranking.wrong, FEW)
    return Finding(ranking.draws(Method.SARE_AND_COUNT), mean_draws(map(ranking.draws, CONFIDENCES)))


def count_gain(ranking: Ranking) -> Finding:
    require_both_classes(ranking.wrong, FEW)
    return Finding(ranking.draws(Method.SARE_AND_COUNT), ranking.draws(Method.SARE))


def zeros(split: Split) -> Finding:
    require_both_classes(split.wrong, FEW)
    return Finding(mean_draws(map(split.f1_draws, CONFIDENCES)), split.f1_draws(Method.FLAG_EVERYTHING))


def mean_over_runs(found: Mapping[Run, Finding]) -> tuple[Finding, list[Run]]:
    """One finding from several runs', and the runs that it rests on."""
    beyond_length = [each.beyond_length for each in found.values() if each.beyond_length is not None]
    mean = Finding(
        ours=mean_draws(each.ours for each in found.values()),
        control=mean_draws(each.control for each in found.values()),
        beyond_length=mean_draws(beyond_length) if beyond_length else None,
    )
    return mean, list(found)


def between_models(found: Mapping[Run, Finding]) -> tuple[Finding, list[Run]]:
    """Mean energy's ratio between the highest and lowest model, and between datasets within a model.

    The models are compared on the datasets that all have. The control comes from every model that has
    several, since one dataset alone would give exactly 1, which any two samples beat.
    """
    models = [{run.dataset: run for run in reversed(list(own))} for own in by_model(found).values()]
    datasets = sorted({run.dataset for run in found if all(run.dataset in own for own in models)})
    of_datasets = [np.array([found[run].ours for run in own.values()]) for own in models if len(own) > 1]
    if len(models) < 2 or not datasets or not of_datasets:
        raise CannotCompute("it needs two models on one dataset, and one of them on another")
    if any((finding.ours <= 0).any() for finding in found.values()):
        raise CannotCompute("a ratio needs positive energies")
    of_models = np.array([mean_draws(found[own[name]].ours for name in datasets) for own in models])
    finding = Finding(
        ours=of_models.max(axis=0) / of_models.min(axis=0),
        control=mean_draws(means.max(axis=0) / means.min(axis=0) for means in of_datasets),
    )
    return finding, [run for own in models for run in own.values()]
