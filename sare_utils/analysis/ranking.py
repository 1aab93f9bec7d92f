"""How well scores rank wrong answers first, and how sure we can be of it."""

from collections.abc import Iterable, Mapping
from math import erfc
from typing import NamedTuple

import numpy as np
import pandas as pd

from sare_utils.errors import CannotCompute

RESAMPLES = 2000
FEW = 20  # with fewer right or wrong answers than this, a result is marked
METRICS = ("AUROC", "AUPRC")


class Estimate(NamedTuple):
    """A value, with its 95% bootstrap interval and the two-sided p-value against a null value."""

    value: float
    low: float
    high: float
    p: float

    def __str__(self) -> str:
        return self.text()

    def text(self, digits: int = 2) -> str:
        return f"{self.value:z.{digits}f} ({self.low:z.{digits}f} to {self.high:z.{digits}f})"


def require_both_classes(wrong: np.ndarray, least: int) -> None:
    n_wrong, n_right = int(wrong.sum()), int((~wrong).sum())
    if min(n_wrong, n_right) < least:
        raise CannotCompute(
            f"it needs {least} right and {least} wrong answers, and has {n_right} and {n_wrong}"
        )


def has_few(wrong: np.ndarray) -> bool:
    return bool(min(wrong.sum(), (~wrong).sum()) < FEW)


def ranking_metrics(wrong: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """AUROC and average precision, (2, resamples), under each column of (traces, resamples) weights."""
    order = np.argsort(-score, kind="stable")
    last_of_tie = np.flatnonzero(np.append(np.diff(score[order]) != 0, True))
    weights = weights[order]
    flagged = weights.cumsum(0)[last_of_tie]
    hits = (weights * wrong[order, None]).cumsum(0)[last_of_tie]
    alarms = flagged - hits
    new_hits, new_alarms = np.diff(hits, axis=0, prepend=0), np.diff(alarms, axis=0, prepend=0)
    auroc = (new_alarms * (hits - new_hits / 2)).sum(0, dtype=float) / (hits[-1] * alarms[-1])
    return np.stack([auroc, (new_hits * hits / np.maximum(flagged, 1)).sum(0, dtype=float) / hits[-1]])


def resampled_weights(groups: np.ndarray | pd.Series) -> np.ndarray:
    """(rows, 1 + resamples): how often each row is drawn, with its whole group. The data itself is first."""
    unit = pd.factorize(groups)[0]
    units = unit.max() + 1
    counts = np.random.default_rng(0).multinomial(units, np.full(units, 1 / units), RESAMPLES)
    return np.vstack([np.ones(units), counts], dtype=np.float32).T[unit]


class Ranking:
    """Scores judged on the same traces, and on the same resamples, so that differences are paired.

    A score is higher for wrong, and is one row or, from repeated cross-validation, several, whose
    metrics are averaged. Traces that share a `group`, such as a question, are resampled together.
    """

    def __init__(self, wrong: np.ndarray, scores: Mapping[str, np.ndarray], groups: np.ndarray | None = None):
        self.wrong, self.scores = np.asarray(wrong, bool), scores
        require_both_classes(self.wrong, 2)
        for name, score in scores.items():
            if not np.isfinite(score).all():
                raise CannotCompute(f"{name} is not finite for every trace")
        self.groups = np.arange(len(wrong)) if groups is None else groups
        weights = resampled_weights(self.groups)
        weights = weights[:, weights[self.wrong].any(0) & weights[~self.wrong].any(0)]
        # A few resamples at a time stay in the processor's cache.
        self._weights = [np.ascontiguousarray(part) for part in np.array_split(weights, 32, axis=1)]
        self._draws: dict[str, np.ndarray] = {}

    def draws(self, name: str, metric: str = "AUROC") -> np.ndarray:
        """The metric on the data, and then on each resample."""
        if name not in self._draws:
            rows = np.atleast_2d(np.asarray(self.scores[name], float))
            each = [np.hstack([ranking_metrics(self.wrong, row, w) for w in self._weights]) for row in rows]
            self._draws[name] = np.mean(each, axis=0)
        return self._draws[name][METRICS.index(metric)]

    def estimate(self, name: str, metric: str = "AUROC") -> Estimate:
        """The metric, with p against chance."""
        return summarise(self.draws(name, metric), 0.5 if metric == "AUROC" else self.wrong.mean())

    def difference(self, name: str, other: str, metric: str = "AUROC") -> Estimate:
        """`name` minus `other`, with p against no difference."""
        return summarise(self.draws(name, metric) - self.draws(other, metric))

    def table(self) -> pd.DataFrame:
        rows = [
            (name, metric, *self.estimate(name, metric)[:3]) for name in self.scores for metric in METRICS
        ]
        return pd.DataFrame(rows, columns=["method", "metric", "value", "low", "high"])


def summarise(draws: np.ndarray, null: float = 0) -> Estimate:
    """Of a statistic on the data, and then on each resample."""
    value, resampled = float(draws[0]), draws[1:]
    low, high = np.quantile(resampled, [0.025, 0.975])
    # Counting resamples cannot give a p-value under 1 / RESAMPLES, which Holm's correction needs.
    z = abs(value - null) / max(resampled.std(), 1e-6)
    return Estimate(value, float(low), float(high), erfc(z / 2**0.5))


def mean_draws(of_runs: Iterable[np.ndarray]) -> np.ndarray:
    """The draws of a mean over runs. Its interval covers the choice of traces, and not that of runs."""
    parts = list(of_runs)
    if not parts:
        raise CannotCompute(f"no run has {FEW} right and {FEW} wrong answers")
    return np.mean([part[: min(map(len, parts))] for part in parts], axis=0)


def holm(p_values: np.ndarray) -> np.ndarray:
    """p-values adjusted so that the chance of any false finding among them all stays at the level."""
    p = np.asarray(p_values, float)
    order = np.argsort(p)
    adjusted = np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)
