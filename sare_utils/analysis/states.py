"""Reasoning states (the paper's 3.2), and how traces move through them (3.3)."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.cluster import KMeans

from sare_utils.errors import CannotCompute

SEED = 42


class States(NamedTuple):
    """A fitted clusterer, and its clusters in the order of the states."""

    clusterer: Any
    order: list[int]

    def assign(self, spectra: np.ndarray) -> np.ndarray:
        """Each spectrum's state, from 1. A cluster that held no training step comes after the rest."""
        if isinstance(self.clusterer, KMeans):  # in float32, rounding would decide a step near a border
            clusters = cdist(spectra, self.clusterer.cluster_centers_, "sqeuclidean").argmin(axis=1)
        else:
            clusters = self.clusterer.predict(spectra)
        place = pd.Index(self.order).get_indexer(clusters)
        return np.where(place < 0, len(self.order), place) + 1


def spectra_of(steps: pd.DataFrame, clusterer: Any = None) -> np.ndarray:
    """The `spectrum` column of some `steps` as a (steps, 64) array, in a precision that suits `clusterer`."""
    if steps.empty:
        return np.empty((0, 0))
    return _for(clusterer, np.array(steps["spectrum"].tolist(), dtype=float))


def _for(clusterer: Any, spectra: np.ndarray) -> np.ndarray:
    """K-Means is quicker on float32, as spectra are stored. A covariance matrix needs float64."""
    return spectra.astype(np.float32) if isinstance(clusterer, KMeans) else spectra


def papers_clusterer(k: int) -> KMeans:
    return KMeans(k, n_init=10, random_state=SEED)


def fit_states(spectra: np.ndarray, positions: np.ndarray, k: int = 7, clusterer: Any = None) -> States:
    """Cluster the steps' `spectra` with a copy of `clusterer`, or else into `k` by K-Means as in A.1.

    States are numbered by the most frequent of their steps' `positions`, and ties by the mean.
    """
    model = papers_clusterer(k) if clusterer is None else _seeded(clusterer)
    needed = getattr(model, "n_clusters", None) or getattr(model, "n_components", 1)
    if (distinct := len(np.unique(spectra.sum(1)))) < needed:
        raise CannotCompute(f"{needed} states need {needed} different steps, and there are {distinct}")
    spectra = _for(model, spectra)
    try:
        model.fit(spectra)
    except ValueError as error:
        raise CannotCompute(f"{type(model).__name__} could not be fitted ({error})") from error
    clusters = model.predict(spectra)

    def usual_position(cluster: int) -> tuple[int, float]:
        own = positions[clusters == cluster]
        return int(np.bincount(own).argmax()), own.mean()

    return States(model, sorted(np.unique(clusters).tolist(), key=usual_position))


def _seeded(clusterer: Any) -> Any:
    """An unseeded one would give a chapter other states each time it runs."""
    model = clone(clusterer, safe=False)
    if hasattr(model, "get_params"):
        unset = [name for name, value in model.get_params().items() if value is None]
        model.set_params(**{name: SEED for name in unset if name.endswith("random_state")})
    return model


def find_states(steps: pd.DataFrame, k: int = 7, clusterer: Any = None) -> pd.DataFrame:
    """The `steps` with a `state` column, from one clustering of all their spectra.

    `clusterer` is a scikit-learn estimator with `fit` and `predict`. By default it is K-Means, with `k`
    clusters. States are numbered from 1, by the position in a trace at which they most often occur.
    """
    spectra = spectra_of(steps)
    states = fit_states(spectra, steps["step"].to_numpy(int), k, clusterer)
    return steps.assign(state=states.assign(spectra))


def transitions(steps: pd.DataFrame) -> pd.DataFrame:
    """A row for each move between `steps` of a trace: `from`, `to`, and `velocity`, its change in energy."""
    steps = steps.sort_values(["id", "step"])
    after = steps.groupby("id")[["state", "energy"]].shift(-1)
    moves = {"from": steps["state"], "to": after["state"], "velocity": after["energy"] - steps["energy"]}
    return pd.DataFrame(moves).dropna(subset="to").astype({"to": int})


def transition_matrix(steps: pd.DataFrame) -> pd.DataFrame:
    """Eq. 1, from `steps` that have a `state`. A state that no trace leaves has a row of NaN."""
    counts = _by_pair(steps, "size").fillna(0)
    return counts.div(counts.sum(axis=1), axis=0)


def energy_velocities(steps: pd.DataFrame) -> pd.DataFrame:
    """The mean change in energy between `steps`, from each state to each. NaN for a move never made."""
    return _by_pair(steps, "mean")


def _by_pair(steps: pd.DataFrame, how: str) -> pd.DataFrame:
    states = np.sort(steps["state"].unique())
    table = transitions(steps).groupby(["from", "to"])["velocity"].agg(how).unstack()
    return table.reindex(index=states, columns=states).astype(float)
