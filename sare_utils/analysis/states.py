"""Reasoning states (the paper's 3.2), and how traces move through them (3.3)."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import rel_entr
from scipy.stats import random_table
from scipy.stats.contingency import crosstab, expected_freq
from sklearn.cluster import KMeans

from sare_utils.errors import CannotCompute


class States(NamedTuple):
    centres: np.ndarray  # (K, 64): state 1 first

    def assign(self, spectra: np.ndarray) -> np.ndarray:
        """Each spectrum's nearest state, from 1."""
        return ((self.centres**2).sum(1) - 2 * spectra @ self.centres.T).argmin(1) + 1


def spectra_of(steps: pd.DataFrame) -> np.ndarray:
    return np.array(steps["spectrum"].tolist(), dtype=float).reshape(len(steps), -1 if len(steps) else 0)


def fit_states(spectra: np.ndarray, positions: np.ndarray, k: int = 7) -> States:
    """K-Means as in A.1. States are numbered by their most frequent position, ties by the mean."""
    if (distinct := len(np.unique(spectra.sum(1)))) < k:
        raise CannotCompute(f"{k} states need {k} different steps, and there are {distinct}")
    means = KMeans(k, n_init=10, random_state=42).fit(spectra.astype(np.float32))  # as they are stored
    held = [positions[means.labels_ == cluster] for cluster in range(k)]
    order = sorted(range(k), key=lambda c: (np.bincount(held[c]).argmax(), held[c].mean()))
    return States(means.cluster_centers_[order].astype(float))


def find_states(steps: pd.DataFrame, k: int = 7) -> pd.DataFrame:
    """The steps with a `state` column, from one clustering of them all."""
    spectra = spectra_of(steps)
    return steps.assign(state=fit_states(spectra, steps["step"].to_numpy(int), k).assign(spectra))


def transitions(steps: pd.DataFrame) -> pd.DataFrame:
    """A row for each move within a trace: `from`, `to`, and `velocity`, the change in energy."""
    steps = steps.sort_values(["id", "step"])
    after = steps.groupby("id")[["state", "energy"]].shift(-1)
    moves = {"from": steps["state"], "to": after["state"], "velocity": after["energy"] - steps["energy"]}
    return pd.DataFrame(moves).dropna(subset="to").astype({"to": int})


def transition_matrix(steps: pd.DataFrame) -> pd.DataFrame:
    """Eq. 1. A state that no trace leaves has a row of NaN, since its probabilities are undefined."""
    counts = _by_pair(steps, "size").fillna(0)
    return counts.div(counts.sum(axis=1), axis=0)


def energy_velocities(steps: pd.DataFrame) -> pd.DataFrame:
    """The mean change in energy from each state to each. NaN where no trace makes the move."""
    return _by_pair(steps, "mean")


def memory_test(steps: pd.DataFrame, shuffles: int = 999) -> tuple[float, float, float]:
    """What the previous state says of the next, beyond the present one. A Markov chain has nothing.

    Gives that conditional mutual information in bits, its mean when the previous states are shuffled
    among the moves out of each state, and the p-value of that permutation test.
    """
    steps = steps.sort_values(["id", "step"])
    by_trace = steps.groupby("id")["state"]
    triples = pd.concat([by_trace.shift(1), steps["state"], by_trace.shift(-1)], axis=1).dropna()
    if len(triples) < 20:
        raise CannotCompute(f"it needs 20 runs of three steps, and has {len(triples)}")
    before, now, after = triples.to_numpy(int).T
    bits = np.zeros(1 + shuffles)
    for state in np.unique(now):
        seen = crosstab(before[now == state], after[now == state]).count
        if min(seen.shape) > 1:
            shuffled = random_table.rvs(seen.sum(1), seen.sum(0), size=shuffles, random_state=int(state))
            tables = np.concatenate([seen[None], shuffled])
            bits += rel_entr(tables, expected_freq(seen)).sum((1, 2)) / (len(now) * np.log(2))
    return float(bits[0]), float(bits[1:].mean()), float((bits >= bits[0] - 1e-12).mean())


def _by_pair(steps: pd.DataFrame, how: str) -> pd.DataFrame:
    states = np.sort(steps["state"].unique())
    table = transitions(steps).groupby(["from", "to"])["velocity"].agg(how).unstack()
    return table.reindex(index=states, columns=states).astype(float)
