"""Predict wrong answers from a trace's features, under cross-validation."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from sare_utils.analysis.features import energy_features, state_features
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import Ranking, require_both_classes
from sare_utils.analysis.states import fit_states, spectra_of
from sare_utils.errors import CannotCompute

# Each baseline's column, and the sign that makes higher mean wrong.
BASELINES = {
    "Token count": ("n_tokens", 1),
    "Log-probability": ("mean_logprob", -1),
    "Entropy": ("neg_entropy", -1),
    "Perplexity": ("neg_perplexity", -1),
    "Self-certainty": ("self_certainty", -1),
}
CONFIDENCES = [name for name, (_, sign) in BASELINES.items() if sign < 0]
DUMMY = "Flag everything"
Splits = list[tuple[np.ndarray, np.ndarray]]


class Fold(NamedTuple):
    repeat: int
    train: np.ndarray
    test: np.ndarray
    state_features: np.ndarray  # of every trace, from states fitted for this fold


class Cases:
    """The traces that a detector is judged on, and their steps.

    A trace with no final answer is wrong by rule and often the longest, so it is left out unless
    `every_trace` is set. So is one with no measured step. With no `grader`, every measured trace is in.
    """

    def __init__(
        self,
        traces: pd.DataFrame,
        steps: pd.DataFrame,
        grader: str | None = "correct",
        every_trace: bool = False,
    ) -> None:
        steps = steps[steps["energy"].notna()]
        usable = traces["mean_logprob"].notna() & (every_trace | traces["id"].isin(steps["id"]))
        if grader:
            usable &= traces[grader].notna() & (every_trace | traces.get("parsed", True))
        self.traces = traces[usable].reset_index(drop=True)
        self.steps = self.traces[["id"]].merge(steps.sort_values("step"), on="id")
        self.wrong = ~self.traces[grader].to_numpy(bool) if grader else np.empty(0, bool)
        self.groups = self.traces.get("problem_id", self.traces["id"]).to_numpy()
        self._owner = pd.Index(self.traces["id"]).get_indexer(self.steps["id"])
        self._spectra = spectra_of(self.steps)

    def by_trace(self, values: np.ndarray) -> list[np.ndarray]:
        edges = np.searchsorted(self._owner, np.arange(len(self.traces) + 1)).tolist()
        return [values[start:end] for start, end in pairwise(edges)]

    def energy_features(self, energy: pd.Series | None = None) -> np.ndarray:
        """From the steps' energies, or from another value for each step."""
        values = (self.steps["energy"] if energy is None else energy).to_numpy(float)
        return np.array([energy_features(own[~np.isnan(own)]) for own in self.by_trace(values)])

    def state_features(self, k: int, fit_on: np.ndarray | None = None) -> np.ndarray:
        """With the states fitted on the steps of the traces `fit_on`, or of all."""
        seen = slice(None) if fit_on is None else np.isin(self._owner, fit_on)
        states = fit_states(self._spectra[seen], self.steps["step"].to_numpy(int)[seen], k)
        paths = self.by_trace(states.assign(self._spectra))
        return np.array([state_features(tuple(path.tolist())) for path in paths])

    def baselines(self) -> dict[str, np.ndarray]:
        return {
            name: sign * self.traces[column].to_numpy(float) for name, (column, sign) in BASELINES.items()
        }


def stratified_splits(wrong: np.ndarray, groups: np.ndarray, folds: int, seed: int = 0) -> Splits:
    """Training and test rows, with a question's traces kept together."""
    require_both_classes(wrong, max(folds, 3))
    if (questions := len(set(groups))) < folds:
        raise CannotCompute(f"{folds} folds need as many questions, and there are {questions}")
    if questions == len(groups):
        return list(StratifiedKFold(folds, shuffle=True, random_state=seed).split(wrong, wrong))
    splits = list(StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(wrong, wrong, groups))
    return [(train, test) for train, test in splits if len(test)]


def make_folds(cases: Cases, analysis: Analysis, pooled_states: bool = False) -> list[Fold]:
    """Repeated stratified folds, each with the state features that its training traces give."""
    splits = [
        (repeat, *split)
        for repeat in range(analysis.repeats)
        for split in stratified_splits(cases.wrong, cases.groups, analysis.folds, repeat)
    ]
    pooled = cases.state_features(analysis.K) if pooled_states else None
    return [
        Fold(repeat, train, test, cases.state_features(analysis.K, train) if pooled is None else pooled)
        for repeat, train, test in splits
    ]


def fit_logistic(features: np.ndarray, wrong: np.ndarray) -> Pipeline:
    require_both_classes(wrong, 1)
    return make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky")).fit(features, wrong)


def fit_and_score(features: np.ndarray, wrong: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Every trace's chance of being wrong, by an L2 logistic regression that sees only `train`."""
    return fit_logistic(features[train], wrong[train]).predict_proba(features)[:, 1]


def out_of_fold(
    wrong: np.ndarray, folds: list[Fold], *features: np.ndarray, states: bool = True
) -> np.ndarray:
    """(repeats, traces) scores, each from a detector that never saw the trace."""
    scores = np.empty((folds[-1].repeat + 1, len(wrong)))
    for fold in folds:
        columns = np.column_stack([*features, *[fold.state_features] * states])
        scores[fold.repeat, fold.test] = fit_and_score(columns, wrong, fold.train)[fold.test]
    return scores


def detect(cases: Cases, analysis: Analysis | None = None, controls: bool = True) -> Ranking:
    """SARE's detectors and the baselines, under cross-validation.

    `controls` adds the baselines together, with and without SARE, a shuffled control and the dummy.
    """
    folds, wrong = make_folds(cases, analysis or Analysis()), cases.wrong
    energy, baselines = cases.energy_features(), cases.baselines()
    scores = {
        "SARE + count": out_of_fold(wrong, folds, energy, baselines["Token count"]),
        "SARE": out_of_fold(wrong, folds, energy),
        **baselines,
    }
    if controls:
        scores |= {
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
