"""Our detector's model: a ridge regression for each group of features, and a logistic one over those."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from sare_utils.analysis.detection import Cases, Splits, stratified_splits
from sare_utils.analysis.ranking import FEW, require_both_classes
from sare_utils.beyond.evidence import question_keys
from sare_utils.beyond.feature_groups import (
    LAST_STEP_STATES,
    LAST_TOKEN_STATES,
    NUMBER_CHECKS,
    PLAIN,
    TOKEN_CONFIDENCE,
    features_of,
)
from sare_utils.store.comparing import Measured

# Version 0.3's groups, which need neither tokens nor last tokens' hidden states.
FIRST_DESIGN = (*PLAIN, *LAST_STEP_STATES)
# With those of `rivals.CANDIDATES` that raised its AUROC for SmolLM2-1.7B on GSM8K. Step risks were ruled out
# beforehand, since a detector must be fittable with no labelled steps.
DESIGN = (*FIRST_DESIGN, TOKEN_CONFIDENCE, NUMBER_CHECKS, *LAST_TOKEN_STATES)
INNER_FOLDS = 5
PENALTIES = np.array([1e1, 1e2, 1e3, 1e4, 1e5])
_REACH = 6  # standard deviations, past which one odd trace would decide a score


class Linear(NamedTuple):
    mean: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    intercept: float
    # The same regression, fitted without each inner fold in turn.
    fold_weights: np.ndarray | None = None  # (folds, features)
    fold_intercepts: np.ndarray | None = None

    def __call__(self, features: np.ndarray, folds: np.ndarray | None = None) -> np.ndarray:
        scaled = _scaled(features, self.mean, self.scale)
        whole = scaled @ self.weights + self.intercept
        if folds is None or self.fold_weights is None:
            return whole
        without_each = scaled @ self.fold_weights.T + self.fold_intercepts
        return np.where(folds < 0, whole, without_each[np.arange(len(folds)), folds])


class Stack(NamedTuple):
    experts: dict[str, Linear]  # each group's regression
    weights: np.ndarray  # of their predictions; with the intercept, this is the calibration
    intercept: float

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(self.experts)

    def p_wrong(self, groups: Mapping[str, np.ndarray], folds: np.ndarray | None = None) -> np.ndarray:
        """`folds` has, for each row, the inner fold that held its question, or -1 for a new question."""
        predictions = np.column_stack([expert(groups[name], folds) for name, expert in self.experts.items()])
        return expit(predictions @ self.weights + self.intercept)


# NumPy and SciPy each bring a pool of threads. Between small fits, the two only hold each other up.
on_one_thread = threadpool_limits.wrap(1, user_api="blas")


class Fitted(NamedTuple):
    stack: Stack
    folds: np.ndarray  # each training row's inner fold
    out_of_fold: np.ndarray  # its chance, from regressions that had not seen its question


class Regressions:
    """A ridge regression for each of some `groups`, from which any of their stacks is quickly made."""

    @on_one_thread
    def __init__(self, groups: Mapping[str, np.ndarray], wrong: np.ndarray, questions: np.ndarray) -> None:
        self.wrong, self.inner = wrong, stratified_splits(wrong, questions, INNER_FOLDS)
        self.folds = np.empty(len(wrong), int)
        for fold, (_, held) in enumerate(self.inner):
            self.folds[held] = fold
        self.models = {name: _fit_ridge(features, wrong, self.inner) for name, features in groups.items()}
        self._held_out = {name: model(groups[name], self.folds) for name, model in self.models.items()}

    def fit(self, design: Sequence[str]) -> Fitted:
        """The stack learns from held-out predictions, so a regression that only memorised gets no say."""
        predictions = np.column_stack([self._held_out[name] for name in design])
        logistic = LogisticRegression(alpha=10, solver="newton-cholesky").fit(predictions, self.wrong)
        stack = Stack(
            {name: self.models[name] for name in design}, logistic.coef_[0], logistic.intercept_.item()
        )
        return Fitted(stack, self.folds, logistic.predict_proba(predictions)[:, 1])


def _scaled(features: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    scaled = ((features - mean) / scale).clip(-_REACH, _REACH)
    scaled[np.isnan(scaled)] = 0  # a missing value is the mean
    return scaled


def _fit_ridge(features: np.ndarray, wrong: np.ndarray, inner: Splits) -> Linear:
    """With the penalty that does best on the `inner` folds."""
    scaler = StandardScaler().fit(np.where(np.isnan(features).all(0), 0, features))
    scaled = _scaled(features, scaler.mean_, scaler.scale_).astype(np.float32)
    # On this scale a prediction is about a change in log odds.
    target = ((wrong - wrong.mean()) / wrong.var()).astype(np.float32)
    targets = np.tile(target[:, None], len(PENALTIES))
    by_fold = [Ridge(PENALTIES).fit(scaled[train], targets[train]) for train, _ in inner]
    errors = [
        ridge.predict(scaled[held]) - targets[held] for ridge, (_, held) in zip(by_fold, inner, strict=True)
    ]
    best = (np.vstack(errors) ** 2).mean(0).argmin()
    whole = Ridge(PENALTIES[best]).fit(scaled, target)
    return Linear(
        scaler.mean_,
        scaler.scale_,
        whole.coef_.astype(float),
        float(whole.intercept_),
        np.array([ridge.coef_[best] for ridge in by_fold], float),
        np.array([ridge.intercept_[best] for ridge in by_fold], float),
    )


def fit_stack(groups: Mapping[str, np.ndarray], wrong: np.ndarray, questions: np.ndarray) -> Fitted:
    """The stack of these `groups` of features. Rows with the same value in `questions` share a fold."""
    return Regressions(groups, wrong, questions).fit(list(groups))


class Training(NamedTuple):
    stack: Stack
    traces: pd.DataFrame  # those it learned from, with `run` (its index), `wrong`, `fold` and `p_wrong`
    groups: dict[str, np.ndarray]  # their features


def fit_runs(runs: Sequence[Measured], design: Sequence[str] = DESIGN) -> Training:
    """A stack for the graded traces of the `runs`, on those groups of the `design` that they all have."""
    graded = {at: cases for at, run in enumerate(runs) if len((cases := Cases(run.traces, run.steps)).traces)}
    wrong = np.concatenate([np.empty(0, bool), *(cases.wrong for cases in graded.values())])
    require_both_classes(wrong, FEW)
    traces = pd.concat([cases.traces.assign(run=at) for at, cases in graded.items()], ignore_index=True)
    groups = shared_groups(
        [features_of(runs[at], design, cases, True).groups for at, cases in graded.items()]
    )
    stack, folds, out_of_fold = fit_stack(groups, wrong, question_keys(traces).to_numpy())
    return Training(stack, traces.assign(wrong=wrong, fold=folds, p_wrong=out_of_fold), groups)


def shared_groups(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The rows of all the `parts`, one after another, in the groups that they all have."""
    names = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: np.vstack([part[name] for part in parts]) for name in names}
