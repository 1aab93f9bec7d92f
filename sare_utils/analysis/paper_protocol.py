"""Detection by the paper's protocol: its grader, every trace, pooled states, and one 70/10/20 split."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve
from sklearn.model_selection import train_test_split

from sare_utils.analysis.detection import DUMMY, Cases, fit_and_score
from sare_utils.analysis.ranking import require_both_classes, resampled_weights


class Split(NamedTuple):
    wrong: np.ndarray
    scores: dict[str, np.ndarray]  # of every trace, by detectors fitted on the 70%
    tune: np.ndarray
    test: np.ndarray

    def flags(self, score: np.ndarray) -> np.ndarray:
        """Which test traces reach the threshold that is best on the tuning traces."""
        return score[self.test] >= best_threshold(self.wrong[self.tune], score[self.tune])

    def metrics(self, score: np.ndarray) -> dict[str, float]:
        wrong = self.wrong[self.test]
        return {
            "F1": f1_score(wrong, self.flags(score)),
            "AUPRC": average_precision_score(wrong, score[self.test]),
        }

    def table(self) -> pd.DataFrame:
        return pd.DataFrame({name: self.metrics(score) for name, score in self.scores.items()})

    def f1_draws(self, name: str) -> np.ndarray:
        """F1 on the test traces, and then on resamples of them."""
        wrong, flags = self.wrong[self.test], self.flags(self.scores[name])
        weights = resampled_weights(self.test)
        return 2 * weights[wrong & flags].sum(0) / (weights[wrong].sum(0) + weights[flags].sum(0)).clip(1)


class Protocol:
    """A run's features as published, ready for any number of splits."""

    def __init__(self, traces: pd.DataFrame, steps: pd.DataFrame, k: int = 7) -> None:
        cases = Cases(traces, steps, grader="correct_paper", every_trace=True)
        require_both_classes(cases.wrong, 10)  # so that a tenth of the traces holds both
        self.wrong, self.baselines = cases.wrong, cases.baselines()
        self.features = np.column_stack([cases.energy_features(), cases.state_features(k)])

    def split(self, seed: int = 42) -> Split:
        wrong, rows = self.wrong, np.arange(len(self.wrong))
        train, rest = train_test_split(rows, test_size=0.3, stratify=wrong, random_state=seed)
        tune, test = train_test_split(rest, test_size=2 / 3, stratify=wrong[rest], random_state=seed)
        counted = np.column_stack([self.features, self.baselines["Token count"]])
        scores = {
            "SARE + count": fit_and_score(counted, wrong, train),
            "SARE": fit_and_score(self.features, wrong, train),
            **self.baselines,
            DUMMY: np.ones(len(wrong)),
        }
        return Split(wrong, scores, tune, test)


def as_published(traces: pd.DataFrame, steps: pd.DataFrame, k: int = 7) -> pd.DataFrame:
    """Each method's F1 and AUPRC, as in the paper's Tables 1-3 and 5-10."""
    return Protocol(traces, steps, k).split().table()


def best_threshold(wrong: np.ndarray, score: np.ndarray) -> float:
    """The score from which flagging gives the highest F1."""
    precision, recall, thresholds = precision_recall_curve(wrong, score)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(thresholds[f1[:-1].argmax()])
