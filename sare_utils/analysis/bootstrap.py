"""How sure we can be of a statistic.

A statistic's *draws* are an array: its value on the data, and then on each bootstrap resample.
Arithmetic on draws from the same resamples gives the draws of a difference or a ratio.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import erfc
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sare_utils.errors import CannotCompute

RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value, with its 95% bootstrap interval and the two-sided p-value against a null value."""

    value: float
    low: float
    high: float
    p: float

    def __str__(self) -> str:
        return self.text()

    def text(self, digits: int = 2) -> str:
        """The value and its interval, each to so many `digits`."""
        return f"{self.value:z.{digits}f} ({self.low:z.{digits}f} to {self.high:z.{digits}f})"


class Bootstrap:
    """Resamples of a table's `rows`. Rows that share a `problem_id` are not independent, so go together."""

    def __init__(self, rows: pd.DataFrame) -> None:
        if rows.empty:
            raise CannotCompute("no trace has the steps that it needs")
        self._question, questions = pd.factorize(rows["problem_id"])
        self._weights = _times_drawn(len(questions)).astype(float)

    def mean(self, values: ArrayLike, where: ArrayLike = True) -> np.ndarray:
        """Draws of the mean of `values`, one a row, over the rows `where`. NaN if a resample has none."""
        where = np.broadcast_to(np.asarray(where, bool), self._question.shape)
        total = np.bincount(self._question, np.where(where, np.asarray(values, float), 0)) @ self._weights
        count = np.bincount(self._question, where) @ self._weights
        return total / np.where(count > 0, count, np.nan)


@lru_cache(128)  # drawing takes longer than most statistics, and a chapter asks again for each of its runs
def _times_drawn(groups: int) -> np.ndarray:
    counts = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), RESAMPLES)
    return np.vstack([np.ones(groups), counts]).astype(np.uint8).T


def resampled_weights(groups: np.ndarray | pd.Series) -> np.ndarray:
    """(rows, 1 + resamples): how often each row is drawn, with its whole group. The data itself is first."""
    group, distinct = pd.factorize(groups)
    return _times_drawn(len(distinct))[group].astype(np.float32)


def cover_training(draws: np.ndarray, folds: int = 5) -> np.ndarray:
    """Widen the `draws` of a share or a metric of out-of-fold predictions, from so many `folds`.

    Resampling fixed predictions ignores that each test row also trained the other folds' models. Nadeau
    and Bengio (2003) correct the variance of a mean over J splits from 1/J of one split's to
    1/J + n_test/n_train. We count J as the folds alone, since repeats reuse the same rows.
    """
    widening = (1 + folds / (folds - 1)) ** 0.5
    return (draws[0] + widening * (draws - draws[0])).clip(0, 1)


def summarise(draws: np.ndarray, null: float = 0, level: float = 0.95) -> Estimate:
    """The estimate that some `draws` give, with an interval of that `level`, and p against `null`."""
    value, resampled = float(draws[0]), draws[1:]
    low, high = np.quantile(resampled, [(1 - level) / 2, (1 + level) / 2])
    # Counting resamples cannot give a p-value under 1 / RESAMPLES, which Holm's correction needs.
    z = abs(value - null) / max(resampled.std(), 1e-6)
    return Estimate(value, float(low), float(high), erfc(z / 2**0.5))


def mean_draws(of_runs: Iterable[np.ndarray]) -> np.ndarray:
    """The draws of a mean, from those `of_runs`. They cover the choice of traces, and not that of runs."""
    parts = list(of_runs)
    if not parts:
        raise CannotCompute("no run has enough right and wrong answers")
    shared = min(map(len, parts))
    return np.mean([part[:shared] for part in parts], axis=0)


def holm[K](p_values: Mapping[K, float]) -> dict[K, float]:
    """`p_values`, raised so that the chance of any false finding among them all stays at the level."""
    corrected, floor = {}, 0.0
    for place, test in enumerate(sorted(p_values, key=p_values.__getitem__)):
        floor = max(floor, p_values[test] * (len(p_values) - place))
        corrected[test] = min(floor, 1.0)
    return {test: corrected[test] for test in p_values}


def clear[K](estimates: Mapping[K, Estimate]) -> dict[K, Estimate]:
    """Those `estimates` that differ from their null value at the 5% level, after Holm's correction."""
    corrected = holm({test: estimate.p for test, estimate in estimates.items()})
    return {test: estimate for test, estimate in estimates.items() if corrected[test] < 0.05}
