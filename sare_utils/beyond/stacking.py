"""Our detector's model: a ridge regression for each group of features, and a logistic one over those."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

from sare_utils.analysis.detection import Splits
from sare_utils.beyond.feature_groups import LAST_STATES, PLAIN

# Of the stacks in `rivals.STACKS`, this one did best with SmolLM2-1.7B on GSM8K and CSQA.
DESIGN = (*PLAIN, *LAST_STATES)
INNER_FOLDS = 5
PENALTIES = np.array([1e1, 1e2, 1e3, 1e4, 1e5])
_REACH = 6  # standard deviations, past which one odd trace would decide a score


class Linear(NamedTuple):
    mean: np.ndarray
    scale: np.ndarray
    weights: np.ndarray
    intercept: float

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return _scaled(features, self.mean, self.scale) @ self.weights + self.intercept


class Expert(NamedTuple):
    """One group's regression, and its opinion of each training trace when that was held out."""

    model: Linear
    held_out: np.ndarray


def _scaled(features: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.nan_to_num((features - mean) / scale).clip(-_REACH, _REACH)  # a missing value is the mean


def fit_expert(features: np.ndarray, wrong: np.ndarray, inner: Splits) -> Expert:
    """The penalty is the one that does best on the `inner` folds."""
    scaler = StandardScaler().fit(np.where(np.isnan(features).all(0), 0, features))
    scaled = _scaled(features, scaler.mean_, scaler.scale_).astype(np.float32)
    # On this scale an opinion is about a change in log odds.
    target = ((wrong - wrong.mean()) / wrong.var()).astype(np.float32)
    targets = np.tile(target[:, None], len(PENALTIES))
    held_out = cross_val_predict(Ridge(PENALTIES), scaled, targets, cv=inner)
    best = ((held_out - targets) ** 2).mean(0).argmin()
    ridge = Ridge(PENALTIES[best]).fit(scaled, target)
    model = Linear(scaler.mean_, scaler.scale_, ridge.coef_.astype(float), float(ridge.intercept_))
    return Expert(model, held_out[:, best].astype(float))


class Stack(NamedTuple):
    experts: dict[str, Linear]
    weights: np.ndarray  # of the experts' opinions; with the intercept, this is the calibration
    intercept: float

    def p_wrong(self, signals: Mapping[str, np.ndarray]) -> np.ndarray:
        opinions = np.column_stack([expert(signals[name]) for name, expert in self.experts.items()])
        return expit(opinions @ self.weights + self.intercept)


def fit_stack(experts: Mapping[str, Expert], wrong: np.ndarray, groups: Sequence[str]) -> Stack:
    """It learns from held-out opinions, so an expert that only memorised gets no say."""
    opinions = np.column_stack([experts[name].held_out for name in groups])
    logistic = LogisticRegression(C=0.1, solver="newton-cholesky").fit(opinions, wrong)
    return Stack(
        {name: experts[name].model for name in groups}, logistic.coef_[0], logistic.intercept_.item()
    )
