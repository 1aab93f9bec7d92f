"""Detection by the paper's protocol: its grader, every trace, pooled states, and one 70/10/20 split."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve
from sklearn.model_selection import train_test_split

from sare_utils.analysis.detection import Cases
from sare_utils.analysis.methods import Method
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import require_both_classes


class Split(NamedTuple):
    """One split's `scores` of every trace, by detectors fitted on the 70%. `tune` and `test` are rows."""

    wrong: np.ndarray
    scores: dict[Method, np.ndarray]
    tune: np.ndarray
    test: np.ndarray

    def flags(self, score: np.ndarray) -> np.ndarray:
        """Which test traces have a `score` that reaches the threshold that is best on the tuning traces."""
        return score[self.test] >= best_threshold(self.wrong[self.tune], score[self.tune])

    def metrics(self, score: np.ndarray) -> dict[str, float]:
        """A `score`'s F1 and AUPRC on the test traces."""
        wrong = self.wrong[self.test]
        return {
            "F1": f1_score(wrong, self.flags(score)),
            "AUPRC": average_precision_score(wrong, score[self.test]),
        }

    def table(self) -> pd.DataFrame:
        """`metrics` in rows, with a column for each method."""
        return pd.DataFrame({str(name): self.metrics(score) for name, score in self.scores.items()})


class Protocol:
    """The features of some `traces` and their `steps`, by the `analysis`, ready for the paper's split."""

    def __init__(self, traces: pd.DataFrame, steps: pd.DataFrame, analysis: Analysis | None = None) -> None:
        self.cases = Cases(traces, steps, grader="correct_paper", every_trace=True, analysis=analysis)
        require_both_classes(self.cases.wrong, 10)  # so that a tenth of the traces holds both
        self.features = self.cases.features(self.cases.states()).to_numpy()

    def split(self, seed: int = 42) -> Split:
        """Train on 70% of the traces, and set 10% aside for a threshold. `seed` decides which."""
        wrong, baselines = self.cases.wrong, self.cases.baselines()
        rows = np.arange(len(wrong))
        train, rest = train_test_split(rows, test_size=0.3, stratify=wrong, random_state=seed)
        tune, test = train_test_split(rest, test_size=2 / 3, stratify=wrong[rest], random_state=seed)
        with_count = np.column_stack([self.features, baselines[Method.TOKEN_COUNT]])
        scores = {
            Method.SARE_AND_COUNT: self.cases.chances(with_count, train),
            Method.SARE: self.cases.chances(self.features, train),
            **baselines,
            Method.FLAG_EVERYTHING: np.ones(len(wrong)),
        }
        return Split(wrong, scores, tune, test)


def as_published(
    traces: pd.DataFrame, steps: pd.DataFrame, k: int | None = None, *, analysis: Analysis | None = None
) -> pd.DataFrame:
    """Each method's F1 and AUPRC on some `traces` and their `steps`, as in the paper's Tables 1-3 and 5-10.

    `analysis` chooses the method, and `k` replaces its number of states.
    """
    return Protocol(traces, steps, (analysis or Analysis()).using(K=k)).split().table()


def best_threshold(wrong: np.ndarray, score: np.ndarray) -> float:
    """The score from which flagging gives the highest F1."""
    precision, recall, thresholds = precision_recall_curve(wrong, score)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(thresholds[f1[:-1].argmax()])
