"""Is a trace like those that a detector was trained on? Every limit comes from the training traces alone."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from sare_utils.beyond.feature_groups import MEAN_STATES
from sare_utils.beyond.training_prompts import Prompts, has_training_prompt, text_of
from sare_utils.beyond.wording import Wording, fit_wording

HIDDEN_STATE = MEAN_STATES[0]
FAR = "it is unlike the training traces, as those of another task or writer are"
UNLIKELY = "the model would be unlikely to write it"
NO_ANSWER = 'it does not close with "The final answer is" and an answer'
OTHER_PROMPT = "its prompt is not the training one, which a bare question would be given"
OTHER_WORDING = "its question is written unlike the training ones, as in another notation or language"
_COMPONENTS = 16
# The share of new traces, of the training kind, that each limit is set to decline.
_FAR_SHARE, _UNLIKELY_SHARE, _RARE_SHARE = 0.01, 0.005, 0.005


class Subspace(NamedTuple):
    """The principal components of some standardised hidden states."""

    mean: np.ndarray
    scale: np.ndarray
    components: np.ndarray  # (components, d)

    def distance(self, states: np.ndarray) -> np.ndarray:
        """The root mean square of what the components leave unexplained."""
        scaled = (states - self.mean) / self.scale
        return np.sqrt(((scaled - scaled @ self.components.T @ self.components) ** 2).mean(1))


class Limits(NamedTuple):
    subspace: Subspace
    most_distance: float
    least_mean_logprob: float
    needs_final_answer: bool
    needs_prompt: bool
    wording: Wording | None = None  # if every training trace had a question
    most_rarity: float = 0.0

    def reasons(self, traces: pd.DataFrame, states: np.ndarray, prompts: Prompts) -> list[str]:
        """For each of the `traces`, every way in which it is unlike the training ones. Empty if in none."""
        passed = {
            NO_ANSWER: traces["has_final_answer"].to_numpy(bool) | (not self.needs_final_answer),
            OTHER_PROMPT: _in_prompts(traces, prompts) | (not self.needs_prompt),
            OTHER_WORDING: self._worded_alike(_questions(traces)),
            FAR: self.subspace.distance(states) <= self.most_distance,
            UNLIKELY: traces["mean_logprob"].to_numpy(float) >= self.least_mean_logprob,
        }
        return ["; ".join(why for why, ok in passed.items() if not ok[row]) for row in range(len(traces))]

    def _worded_alike(self, questions: np.ndarray) -> np.ndarray:
        if self.wording is None:
            return np.ones(len(questions), bool)
        return np.array([not each or self.wording.rarity(each) <= self.most_rarity for each in questions])


def fit_limits(traces: pd.DataFrame, states: np.ndarray, prompts: Prompts) -> Limits:
    """From the training `traces`, each with its `fold`, and their mean hidden `states`."""
    # A training trace lies nearer to the components than a new one would, so each is measured held out.
    distances, folds = np.empty(len(states)), traces["fold"].to_numpy()
    for fold in np.unique(folds):
        distances[folds == fold] = _fit_subspace(states[folds != fold]).distance(states[folds == fold])
    limits = Limits(
        subspace=_fit_subspace(states),
        most_distance=_upper_limit(distances, _FAR_SHARE),
        least_mean_logprob=-_upper_limit(-traces["mean_logprob"].to_numpy(float), _UNLIKELY_SHARE),
        needs_final_answer=bool(traces["has_final_answer"].all()),
        needs_prompt=bool(_in_prompts(traces, prompts).all()),
    )
    if (questions := _questions(traces)).all():
        wording, rarities = fit_wording(questions)
        return limits._replace(wording=wording, most_rarity=_most_rarity(rarities))
    return limits


def _most_rarity(rarities: np.ndarray) -> float:
    """Tukey's far-out fence, since another notation is far rarer than any plain question.

    Questions made from a template hardly differ, and the fence alone would then decline many.
    """
    low, high = np.quantile(rarities, [0.25, 0.75])
    return max(float(high + 3 * (high - low)), _upper_limit(rarities, _RARE_SHARE))


def _questions(traces: pd.DataFrame) -> np.ndarray:
    """Empty for a trace that came with only its prompt."""
    given = traces.reindex(columns=["question"]).to_dict("records")
    return np.array([text_of(trace, "question") for trace in given], object)


def _in_prompts(traces: pd.DataFrame, prompts: Prompts) -> np.ndarray:
    given = traces.reindex(columns=["prompt"]).to_dict("records")
    return np.array([has_training_prompt(trace, prompts) for trace in given], bool)


def _fit_subspace(states: np.ndarray) -> Subspace:
    scaler = StandardScaler().fit(states)
    count = max(1, min(_COMPONENTS, len(states) // 4, states.shape[1] // 4))
    pca = PCA(count, svd_solver="randomized", random_state=0).fit(scaler.transform(states))
    return Subspace(scaler.mean_, scaler.scale_, pca.components_)


def _upper_limit(values: np.ndarray, share: float) -> float:
    """What a new value passes with about that chance, as in conformal prediction."""
    return float(np.quantile(values, 1 - share, method="weibull"))
