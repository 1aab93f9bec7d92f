"""Predict wrong answers from a trace's features, under cross-validation."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from sare_utils.analysis.energies import (
    AS_DEFINED,
    BEYOND_LENGTH,
    RANKS,
    TREATMENTS,
    WITHOUT_EITHER,
    WITHOUT_OUTLIERS,
    beyond_length,
    with_energy,
    without_outliers,
)
from sare_utils.analysis.features import (
    ENERGY_FEATURES,
    STATE_FEATURES,
    energy_features,
    feature_table,
    state_features,
)
from sare_utils.analysis.methods import Method
from sare_utils.analysis.options import Analysis, FeatureFunction
from sare_utils.analysis.ranking import Ranking, require_both_classes
from sare_utils.analysis.states import States, fit_states, spectra_of
from sare_utils.errors import CannotCompute, SareError
from sare_utils.store.comparing import with_verdict_columns

# Each baseline's column, and the sign that makes higher mean wrong.
BASELINES = {
    Method.TOKEN_COUNT: ("n_tokens", 1),
    Method.LOG_PROBABILITY: ("mean_logprob", -1),
    Method.ENTROPY: ("neg_entropy", -1),
    Method.PERPLEXITY: ("neg_perplexity", -1),
    Method.SELF_CERTAINTY: ("self_certainty", -1),
}
Splits = list[tuple[np.ndarray, np.ndarray]]


class Fold(NamedTuple):
    """One split of the cases. `train` and `test` are row numbers."""

    repeat: int
    train: np.ndarray
    test: np.ndarray
    features: pd.DataFrame  # of every trace, with states that were fitted for this fold


class Cases:
    """The `traces` that a detector is judged on, and their `steps`, with the energy that `analysis` chooses.

    `grader` is the column that says whether an answer is right. With None, every measured trace is in.
    A trace with no final answer is wrong by rule and often the longest, so it is left out unless
    `every_trace` is set. So is one with no measured step.

    `wrong` has a flag for each trace that is in, and `groups` has its question.
    """

    def __init__(
        self,
        traces: pd.DataFrame,
        steps: pd.DataFrame,
        grader: str | None = "correct",
        every_trace: bool = False,
        *,
        analysis: Analysis | None = None,
    ) -> None:
        self._given = traces, steps, grader, every_trace
        self.analysis = analysis or Analysis()
        traces, steps = with_verdict_columns(traces), with_energy(steps, self.analysis)
        steps = steps[steps["energy"].notna()]
        usable = traces["mean_logprob"].notna() & (every_trace | traces["id"].isin(steps["id"]))
        if grader:
            usable &= traces[grader].notna() & (every_trace | traces["parsed"])
        self.traces = traces[usable].reset_index(drop=True)
        self.wrong = ~self.traces[grader].to_numpy(bool) if grader else np.empty(0, bool)
        self.groups = self.traces["problem_id"].to_numpy()

        # The steps keep their index, so that a column of the given table still lines up with them.
        owner = pd.Index(self.traces["id"]).get_indexer(steps["id"])
        order = np.lexsort([steps["step"].to_numpy(), owner])
        order = order[owner[order] >= 0]
        self._use_steps(steps.iloc[order], owner[order])
        self._clustered = self._spectra, self.steps["step"].to_numpy(int), self._owner
        self._fitted: dict[bytes, States] = {}
        self._features_by_path: dict[tuple[int, bytes, bytes], Mapping[str, float]] = {}
        self._treated: dict[str, Cases] = {}
        self._without_length = False

    def _use_steps(self, steps: pd.DataFrame, owner: np.ndarray) -> None:
        self.steps, self._owner = steps, owner
        self._spans = list(pairwise(np.searchsorted(owner, np.arange(len(self.traces) + 1)).tolist()))
        self._spectra = spectra_of(steps)
        self._energy_features: np.ndarray | None = None
        self._features_by_states: dict[bytes, pd.DataFrame] = {}

    def under(self, analysis: Analysis) -> Cases:
        """The same traces and steps, by another `analysis`."""
        return self if analysis == self.analysis else Cases(*self._given, analysis=analysis)

    def treated(self, treatment: str) -> Cases:
        """The same traces, folds and reasoning states, under a `treatment` of outliers or of length.

        To take length out, every feature and baseline loses what the trace's token count predicts of it.
        """
        if treatment not in TREATMENTS:
            raise SareError(f"There is no treatment {treatment}. There are: {', '.join(TREATMENTS)}.")
        if treatment not in self._treated:
            cases = copy(self.treated(WITHOUT_OUTLIERS) if treatment == WITHOUT_EITHER else self)
            cases._treated = {}
            if treatment in (BEYOND_LENGTH, WITHOUT_EITHER):
                cases._without_length = True
            elif treatment != AS_DEFINED:
                ranks = self.steps["energy"].rank(pct=True)
                energy = ranks if treatment == RANKS else without_outliers(self.steps, self.analysis)
                kept = energy.notna().to_numpy()
                cases._use_steps(self.steps.assign(energy=energy)[kept], self._owner[kept])
            self._treated[treatment] = cases
        return self._treated[treatment]

    def by_trace(self, values: np.ndarray) -> list[np.ndarray]:
        """`values`, which has a row for each step, split by trace."""
        return [values[start:end] for start, end in self._spans]

    def states(self, fit_on: np.ndarray | None = None) -> np.ndarray:
        """Each step's reasoning state, with the clusterer fitted on the traces `fit_on`, or on all."""
        spectra, positions, owner = self._clustered
        seen = np.ones(len(owner), bool) if fit_on is None else np.isin(owner, fit_on)
        if (key := seen.tobytes()) not in self._fitted:
            k, clusterer = self.analysis.K, self.analysis.clusterer
            self._fitted[key] = fit_states(spectra[seen], positions[seen], k, clusterer)
        return self._fitted[key].assign(self._spectra)

    def features(self, states: np.ndarray) -> pd.DataFrame:
        """A row of features for each trace, given its steps' `states`. A trace with no steps has zeros."""
        own, key = self.analysis.features, states.tobytes()
        if key not in self._features_by_states:
            made = self._papers_features(states) if own is None else self._own_features(own, states)
            self._features_by_states[key] = made
        features = self._features_by_states[key].copy()
        return self._beyond_length(features) if self._without_length else features

    def _beyond_length(self, table: pd.DataFrame) -> pd.DataFrame:
        """Rounded, or scaling would blow up what rounding errors leave of a constant column."""
        return beyond_length(table, self.traces["n_tokens"]).round(9)

    def _papers_features(self, states: np.ndarray) -> pd.DataFrame:
        if self._energy_features is None:
            self._energy_features = self.energy_features()
        of_states = [state_features(tuple(path.tolist())) for path in self.by_trace(states)]
        values = np.column_stack([self._energy_features, of_states])
        return pd.DataFrame(values, columns=[*ENERGY_FEATURES, *STATE_FEATURES])

    def _own_features(self, features: FeatureFunction, states: np.ndarray) -> pd.DataFrame:
        steps, ids = self.steps.assign(state=states), self.traces["id"].tolist()
        energy, rows = steps["energy"].to_numpy(), {}
        for trace, (start, end) in enumerate(self._spans):
            if start < end:
                # Most folds and treatments leave a trace as it was, and a call on a table is slow.
                key = trace, states[start:end].tobytes(), energy[start:end].tobytes()
                if key not in self._features_by_path:
                    self._features_by_path[key] = features(steps.iloc[start:end])
                rows[ids[trace]] = self._features_by_path[key]
        return feature_table(rows).reindex(ids, fill_value=0).reset_index(drop=True)

    def energy_features(self, energy: pd.Series | None = None) -> np.ndarray:
        """The paper's seven features of each trace's energies, or of another value for each step.

        That `energy` is a column of the steps that were given, or of `steps`, and is matched by its index.
        """
        if energy is None:
            energy = self.steps["energy"]
        elif not (isinstance(energy, pd.Series) and energy.index.is_unique):
            raise SareError("energy must be a column of the steps, with an index that tells them apart.")
        elif not self.steps.index.isin(energy.index).all():
            raise SareError("energy lacks some of the steps. It must have the index of the steps' table.")
        else:
            energy = energy.loc[self.steps.index]
        return np.array(
            [energy_features(own[~np.isnan(own)]) for own in self.by_trace(energy.to_numpy(float))]
        )

    def baselines(self) -> dict[Method, np.ndarray]:
        """The paper's five baselines, each turned so that higher means wrong."""
        table = pd.DataFrame({name: sign * self.traces[column] for name, (column, sign) in BASELINES.items()})
        if self._without_length:
            table = self._beyond_length(table)
            table[Method.TOKEN_COUNT] = 0
        return {name: table[name].to_numpy(float) for name in BASELINES}

    def folds(self, pooled_states: bool = False) -> list[Fold]:
        """Repeated stratified folds. States come from a fold's training traces, or all if `pooled_states`."""
        splits = [
            (repeat, train, test)
            for repeat in range(self.analysis.repeats)
            for train, test in stratified_splits(self.wrong, self.groups, self.analysis.folds, seed=repeat)
        ]
        if pooled_states:
            features = self.features(self.states())
            return [Fold(repeat, train, test, features) for repeat, train, test in splits]
        return [
            Fold(repeat, train, test, self.features(self.states(train))) for repeat, train, test in splits
        ]

    def chances(self, inputs: np.ndarray, train: np.ndarray) -> np.ndarray:
        """Every trace's chance of being wrong, by a classifier of its `inputs` that saw only rows `train`."""
        require_both_classes(self.wrong[train], 1)
        # One memory layout gives one rounding, which orders the traces whose scores all but tie.
        inputs, own = np.ascontiguousarray(inputs), self.analysis.classifier
        classifier = papers_classifier() if own is None else clone(own)
        return classifier.fit(inputs[train], self.wrong[train]).predict_proba(inputs)[:, 1]

    def out_of_fold(
        self, folds: list[Fold], *extra: ArrayLike, keep: Sequence[str] | None = None
    ) -> np.ndarray:
        """(repeats, traces) chances of being wrong, each from a classifier that never saw the trace.

        It sees the features of the `folds`, or just those named in `keep`, and any `extra` columns.
        """
        scores = np.empty((folds[-1].repeat + 1, len(self.wrong)))
        for fold in folds:
            features = fold.features if keep is None else fold.features[list(keep)]
            inputs = np.column_stack([features, *extra])
            scores[fold.repeat, fold.test] = self.chances(inputs, fold.train)[fold.test]
        return scores


def papers_classifier() -> Pipeline:
    return make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky"))


def stratified_splits(wrong: np.ndarray, groups: np.ndarray, folds: int, seed: int = 0) -> Splits:
    """Training and test rows for so many `folds`, each with about the same share of `wrong` answers.

    Traces with the same value in `groups`, such as their question, stay together. `seed` decides the rest.
    """
    require_both_classes(wrong, max(folds, 3))
    if (questions := len(set(groups))) < folds:
        raise CannotCompute(f"{folds} folds need as many questions, and there are {questions}")
    if questions == len(groups):
        return list(StratifiedKFold(folds, shuffle=True, random_state=seed).split(wrong, wrong))
    splits = list(StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(wrong, wrong, groups))
    return [(train, test) for train, test in splits if len(test)]


def detect(
    cases: Cases,
    analysis: Analysis | None = None,
    controls: bool = True,
    *,
    features: FeatureFunction | None = None,
    clusterer: Any = None,
) -> Ranking:
    """How well SARE's detectors and the baselines find the wrong answers among `cases`, out of fold.

    `analysis` is by default the one that the cases were made with. `features` and `clusterer` replace its
    own. `controls` adds the baselines together, with and without SARE, SARE on shuffled traces, and a
    score that flags everything.
    """
    cases = cases.under((analysis or cases.analysis).using(features=features, clusterer=clusterer))
    folds, baselines = cases.folds(), cases.baselines()
    scores = {
        Method.SARE_AND_COUNT: cases.out_of_fold(folds, baselines[Method.TOKEN_COUNT]),
        Method.SARE: cases.out_of_fold(folds),
        **baselines,
    }
    if controls:
        scores |= {
            Method.BASELINES: cases.out_of_fold(folds, *baselines.values(), keep=[]),
            Method.BASELINES_AND_SARE: cases.out_of_fold(folds, *baselines.values()),
            Method.SHUFFLED: cases.out_of_fold([_shuffled(fold) for fold in folds]),
            Method.FLAG_EVERYTHING: np.ones(len(cases.wrong)),
        }
    return Ranking(cases.wrong, scores, cases.groups, cases.analysis.folds)


def _shuffled(fold: Fold) -> Fold:
    """Each label is given another trace's features, which shows what no signal looks like."""
    order = np.random.default_rng(fold.repeat).permutation(len(fold.features))
    return fold._replace(features=fold.features.iloc[order])
