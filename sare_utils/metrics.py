"""How well scores rank wrong answers first, and how sure we can be of it."""

from collections.abc import Mapping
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
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})".replace("-0.00", "0.00")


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


class Ranking:
    """Scores judged on the same traces, and on the same resamples, so that differences are paired.

    A score is higher for wrong, and is one row or, from repeated cross-validation, several, whose
    metrics are averaged. Traces that share a `group`, such as a question, are resampled together.
    """

    def __init__(self, wrong: np.ndarray, scores: Mapping[str, np.ndarray], groups: np.ndarray | None = None):
        self.wrong, self.scores = np.asarray(wrong, bool), scores
        require_both_classes(self.wrong, 2)
        unit = np.arange(len(wrong)) if groups is None else pd.factorize(groups)[0]
        units = unit.max() + 1
        counts = np.random.default_rng(0).multinomial(units, np.full(units, 1 / units), RESAMPLES)
        weights = np.vstack([np.ones(units), counts]).T[unit].astype(np.float32)  # the data itself is first
        weights = weights[:, weights[self.wrong].any(0) & weights[~self.wrong].any(0)]
        self._metrics = {}
        for name, score in scores.items():
            if not np.isfinite(score).all():
                raise CannotCompute(f"{name} is not finite for every trace")
            rows = np.atleast_2d(np.asarray(score, float))
            self._metrics[name] = np.mean([ranking_metrics(self.wrong, row, weights) for row in rows], axis=0)

    def estimate(self, name: str, metric: str = "AUROC") -> Estimate:
        """The metric, with p against chance."""
        row = METRICS.index(metric)
        return _estimate(self._metrics[name][row], (0.5, self.wrong.mean())[row])

    def difference(self, name: str, other: str, metric: str = "AUROC") -> Estimate:
        """`name` minus `other`, with p against no difference."""
        return _estimate((self._metrics[name] - self._metrics[other])[METRICS.index(metric)], 0)

    def table(self) -> pd.DataFrame:
        rows = [
            (name, metric, *self.estimate(name, metric)[:3]) for name in self.scores for metric in METRICS
        ]
        return pd.DataFrame(rows, columns=["method", "metric", "value", "low", "high"])


def _estimate(values: np.ndarray, null: float) -> Estimate:
    value, resampled = float(values[0]), values[1:]
    low, high = np.quantile(resampled, [0.025, 0.975])
    # Counting resamples cannot give a p-value under 1 / RESAMPLES, which Holm's correction needs.
    z = abs(value - null) / max(resampled.std(), 1e-6)
    return Estimate(value, float(low), float(high), erfc(z / 2**0.5))


def holm(p_values: np.ndarray) -> np.ndarray:
    """p-values adjusted so that the chance of any false finding among them all stays at the level."""
    p = np.asarray(p_values, float)
    order = np.argsort(p)
    adjusted = np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)
