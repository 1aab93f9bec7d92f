"""Predict wrong answers from a trace's features: carefully, and as the paper does."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler

from sare_utils.errors import CannotCompute
from sare_utils.features import energy_features, state_features
from sare_utils.metrics import Ranking, require_both_classes
from sare_utils.settings import Analysis
from sare_utils.states import fit_states, spectra_of

# Each baseline's column, and the sign that makes higher mean wrong.
BASELINES = {
    "Token count": ("n_tokens", 1),
    "Log-probability": ("mean_logprob", -1),
    "Entropy": ("neg_entropy", -1),
    "Perplexity": ("neg_perplexity", -1),
    "Self-certainty": ("self_certainty", -1),
}
DUMMY = "Flag everything"


class Fold(NamedTuple):
    repeat: int
    train: np.ndarray
    test: np.ndarray
    state_features: np.ndarray  # of every trace, from states fitted for this fold


class Cases:
    """The traces that a detector is judged on, and their steps.

    A trace with no final answer is wrong by rule and often the longest, so it is left out unless
    `every_trace` is set. So is one with no measured step.
    """

    def __init__(
        self, traces: pd.DataFrame, steps: pd.DataFrame, grader: str = "correct", every_trace: bool = False
    ) -> None:
        steps = steps[steps["energy"].notna()]
        usable = traces[grader].notna() & traces["mean_logprob"].notna()
        if not every_trace:
            usable &= traces["id"].isin(steps["id"]) & traces.get("parsed", True)
        self.traces = traces[usable].reset_index(drop=True)
        self.steps = self.traces[["id"]].merge(steps.sort_values("step"), on="id")
        self.wrong = ~self.traces[grader].to_numpy(bool)
        self.groups = self.traces.get("problem_id", self.traces["id"]).to_numpy()
        self._owner = pd.Index(self.traces["id"]).get_indexer(self.steps["id"])
        self._spectra = spectra_of(self.steps)

    def by_trace(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.searchsorted(self._owner, np.arange(1, len(self.traces))))

    def energy_features(self, energy: pd.Series | None = None) -> np.ndarray:
        """From the steps' energies, or from another value for each step."""
        values = (self.steps["energy"] if energy is None else energy).to_numpy(float)
        return np.array([energy_features(own[~np.isnan(own)]) for own in self.by_trace(values)])

    def state_features(self, k: int, fit_on: np.ndarray | None = None) -> np.ndarray:
        """With the states fitted on the steps of the traces `fit_on`, or of all."""
        seen = slice(None) if fit_on is None else np.isin(self._owner, fit_on)
        states = fit_states(self._spectra[seen], self.steps["step"].to_numpy(int)[seen], k)
        return np.array([state_features(own.tolist()) for own in self.by_trace(states.assign(self._spectra))])

    def baselines(self) -> dict[str, np.ndarray]:
        return {
            name: sign * self.traces[column].to_numpy(float) for name, (column, sign) in BASELINES.items()
        }


def make_folds(cases: Cases, analysis: Analysis, pooled_states: bool = False) -> list[Fold]:
    """Repeated stratified folds, which keep a question's traces together."""
    require_both_classes(cases.wrong, max(analysis.folds, 3))
    questions = len(set(cases.groups))
    if questions < analysis.folds:
        raise CannotCompute(f"{analysis.folds} folds need as many questions, and there are {questions}")
    grouped = questions < len(cases.groups)
    pooled = cases.state_features(analysis.K) if pooled_states else None
    folds = []
    for repeat in range(analysis.repeats):
        splitter = StratifiedGroupKFold if grouped else StratifiedKFold
        splits = splitter(analysis.folds, shuffle=True, random_state=repeat).split(
            cases.wrong, cases.wrong, cases.groups if grouped else None
        )
        for train, test in splits:
            states = cases.state_features(analysis.K, train) if pooled is None else pooled
            folds.append(Fold(repeat, train, test, states))
    return folds


def fit_and_score(features: np.ndarray, wrong: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Every trace's chance of being wrong, by an L2 logistic regression that sees only `train`."""
    require_both_classes(wrong[train], 1)
    scaled = StandardScaler().fit(features[train]).transform(features)
    return LogisticRegression(max_iter=1000).fit(scaled[train], wrong[train]).predict_proba(scaled)[:, 1]


def out_of_fold(
    wrong: np.ndarray, folds: list[Fold], *features: np.ndarray, states: bool = True
) -> np.ndarray:
    """(repeats, traces) scores, each from a detector that never saw the trace."""
    scores = np.empty((folds[-1].repeat + 1, len(wrong)))
    for fold in folds:
        columns = np.column_stack([*features, *[fold.state_features] * states])
        scores[fold.repeat, fold.test] = fit_and_score(columns, wrong, fold.train)[fold.test]
    return scores


def detect(cases: Cases, analysis: Analysis | None = None) -> Ranking:
    """SARE's detectors, the baselines, a shuffled control and the dummy, under cross-validation."""
    folds, wrong = make_folds(cases, analysis or Analysis()), cases.wrong
    energy, baselines = cases.energy_features(), cases.baselines()
    length = baselines["Token count"]
    scores = {
        "SARE + count": out_of_fold(wrong, folds, energy, length),
        "SARE": out_of_fold(wrong, folds, energy),
        **baselines,
        "All baselines": out_of_fold(wrong, folds, *baselines.values(), states=False),
        "All baselines + SARE": out_of_fold(wrong, folds, energy, *baselines.values()),
        "SARE, shuffled traces": _on_shuffled_traces(wrong, folds, energy),
        DUMMY: np.ones(len(wrong)),
    }
    return Ranking(wrong, scores, cases.groups)


def _on_shuffled_traces(wrong: np.ndarray, folds: list[Fold], energy: np.ndarray) -> np.ndarray:
    """SARE's detector when each label is given another trace's features: what no signal looks like."""
    orders = [np.random.default_rng(fold.repeat).permutation(len(wrong)) for fold in folds]
    mixed = [
        fold._replace(state_features=np.column_stack([energy, fold.state_features])[order])
        for fold, order in zip(folds, orders, strict=True)
    ]
    return out_of_fold(wrong, mixed)


def as_published(traces: pd.DataFrame, steps: pd.DataFrame, k: int = 7) -> pd.DataFrame:
    """F1 and AUPRC by the paper's protocol: its grader, every trace, pooled states, one 70/10/20 split."""
    cases = Cases(traces, steps, grader="correct_paper", every_trace=True)
    wrong = cases.wrong
    require_both_classes(wrong, 10)  # so that a tenth of the traces holds both
    train, rest = train_test_split(np.arange(len(wrong)), test_size=0.3, stratify=wrong, random_state=42)
    tune, test = train_test_split(rest, test_size=2 / 3, stratify=wrong[rest], random_state=42)
    sare, baselines = np.column_stack([cases.energy_features(), cases.state_features(k)]), cases.baselines()
    scores = {
        "SARE + count": fit_and_score(np.column_stack([sare, baselines["Token count"]]), wrong, train),
        "SARE": fit_and_score(sare, wrong, train),
        **baselines,
        DUMMY: np.ones(len(wrong)),
    }
    results = {
        name: {
            "F1": f1_score(wrong[test], score[test] >= best_threshold(wrong[tune], score[tune])),
            "AUPRC": average_precision_score(wrong[test], score[test]),
        }
        for name, score in scores.items()
    }
    return pd.DataFrame(results)


def best_threshold(wrong: np.ndarray, score: np.ndarray) -> float:
    """The score from which flagging gives the highest F1."""
    precision, recall, thresholds = precision_recall_curve(wrong, score)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(thresholds[f1[:-1].argmax()])
