"""How well scores rank wrong answers first."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sare_utils.analysis.bootstrap import Bootstrap, Estimate, cover_training, resampled_weights, summarise
from sare_utils.errors import CannotCompute, SareError

FEW = 20  # with fewer right or wrong answers than this, a result is marked
FEW_QUESTIONS = 10


def require_both_classes(wrong: np.ndarray, least: int) -> None:
    n_wrong, n_right = int(wrong.sum()), int((~wrong).sum())
    if min(n_wrong, n_right) < least:
        raise CannotCompute(
            f"it needs {least} right and {least} wrong answers, and has {n_right} and {n_wrong}"
        )


def has_few(wrong: np.ndarray) -> bool:
    """Whether `wrong`, which has a flag for each answer, holds too few of either kind to learn from."""
    return bool(min(wrong.sum(), (~wrong).sum()) < FEW)


def auroc(wrong: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a wrong answer outscores a right one, under each column of (traces, draws) weights."""
    right = np.flatnonzero(~wrong)[np.argsort(score[~wrong])]
    below = np.vstack([np.zeros_like(weights[:1]), weights[right].cumsum(0)])  # the weight of the n lowest
    beaten, reached = (np.searchsorted(score[right], score[wrong], side) for side in ("left", "right"))
    wins = (weights[wrong] * (below[beaten] + below[reached])).sum(0, dtype=float) / 2  # a tie counts half
    return wins / (weights[wrong].sum(0, dtype=float) * below[-1])


def average_precision(wrong: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """AUPRC, under each column of (traces, draws) weights."""
    order = np.argsort(-score, kind="stable")
    last_of_tie = np.flatnonzero(np.append(np.diff(score[order]) != 0, True))
    weights = weights[order]
    flagged = weights.cumsum(0)[last_of_tie]
    hits = (weights * wrong[order, None]).cumsum(0)[last_of_tie]
    new_hits = np.diff(hits, axis=0, prepend=0)
    return (new_hits * hits / np.maximum(flagged, 1)).sum(0, dtype=float) / hits[-1]


METRICS = {"AUROC": auroc, "AUPRC": average_precision}


class Ranking:
    """Scores judged on the same traces, and on the same resamples, so that differences are paired.

    `wrong` has a flag for each trace. Each of `scores` is higher for wrong. A fixed score has a value for
    each trace. A learned one is a (repeats, traces) array from cross-validation with so many `folds`: its
    repeats' metrics are averaged, and its intervals cover its training. Traces with the same value in
    `groups`, such as their question, are resampled together.
    """

    metrics: tuple[str, ...] = tuple(METRICS)

    def __init__(
        self,
        wrong: np.ndarray,
        scores: Mapping[Any, np.ndarray],
        groups: np.ndarray | None = None,
        folds: int = 5,
    ) -> None:
        self.wrong, self.scores, self.folds = np.asarray(wrong, bool), scores, folds
        require_both_classes(self.wrong, 2)
        for name, score in scores.items():
            if not np.isfinite(score).all():
                raise CannotCompute(f"{name} is not finite for every trace")
        self.groups = np.arange(len(wrong)) if groups is None else np.asarray(groups)
        self._draws: dict[tuple[str, str], np.ndarray] = {}

    def draws(self, name: str, metric: str = "AUROC") -> np.ndarray:
        """The `metric`, AUROC or AUPRC, of the score `name`: on the data, and then on each resample."""
        if name not in self.scores or metric not in self.metrics:
            metrics, known = " and ".join(self.metrics), ", ".join(map(str, self.scores))
            raise SareError(f"There is no {metric} of {name}. There is {metrics} of: {known}.")
        if (name, metric) not in self._draws:
            score = np.asarray(self.scores[name], float)
            draws = np.mean([self._resampled(row, metric) for row in np.atleast_2d(score)], axis=0)
            self._draws[name, metric] = cover_training(draws, self.folds) if score.ndim == 2 else draws
        return self._draws[name, metric]

    @cached_property
    def _weights(self) -> list[np.ndarray]:
        weights = resampled_weights(self.groups)
        weights = weights[:, weights[self.wrong].any(0) & weights[~self.wrong].any(0)]
        # A few resamples at a time stay in the processor's cache.
        return [np.ascontiguousarray(part) for part in np.array_split(weights, 32, axis=1)]

    def _resampled(self, score: np.ndarray, metric: str) -> np.ndarray:
        return np.hstack([METRICS[metric](self.wrong, score, part) for part in self._weights])

    def within_questions(self) -> Ranking:
        """The same scores, judged only on right and wrong traces of one question, whose difficulty is equal.

        Its AUROC is the mean of each question's, over the questions that have both.
        """
        mixed = (pd.Series(self.wrong).groupby(self.groups).transform("nunique") == 2).to_numpy()
        if (questions := len(set(self.groups[mixed]))) < FEW_QUESTIONS:
            raise CannotCompute(
                f"it needs {FEW_QUESTIONS} questions with both right and wrong answers, and has {questions}"
            )
        scores = {name: np.asarray(score)[..., mixed] for name, score in self.scores.items()}
        return _WithinQuestions(self.wrong[mixed], scores, self.groups[mixed], self.folds)

    def estimate(self, name: str, metric: str = "AUROC") -> Estimate:
        """The `metric` of the score `name`, with p against chance."""
        return summarise(self.draws(name, metric), 0.5 if metric == "AUROC" else self.wrong.mean())

    def difference(self, name: str, other: str, metric: str = "AUROC") -> Estimate:
        """The `metric` of the score `name` minus that of `other`, with p against no difference."""
        return summarise(self.draws(name, metric) - self.draws(other, metric))

    def table(self) -> pd.DataFrame:
        """A row for each score and metric, with its 95% interval."""
        rows = []
        for name in self.scores:
            for metric in self.metrics:
                value, low, high, _ = self.estimate(name, metric)
                rows.append((str(name), metric, value, low, high))
        return pd.DataFrame(rows, columns=["method", "metric", "value", "low", "high"])


class _WithinQuestions(Ranking):
    metrics = ("AUROC",)

    def _resampled(self, score: np.ndarray, metric: str) -> np.ndarray:
        traces = pd.DataFrame({"problem_id": self.groups, "wrong": self.wrong, "score": score})
        ranks = traces.groupby("problem_id")["score"].rank()
        counts = traces.assign(ranks=ranks * self.wrong, right=~self.wrong).groupby("problem_id").sum()
        wins = counts["ranks"] - counts["wrong"] * (counts["wrong"] + 1) / 2  # Mann and Whitney's U
        return Bootstrap(counts.reset_index()).mean(wins / (counts["wrong"] * counts["right"]))
