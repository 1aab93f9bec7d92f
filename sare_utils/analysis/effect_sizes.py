"""Effect sizes for the paper's first research question. `steps` are `measured_steps` with a `state`."""

import numpy as np
import pandas as pd

from sare_utils.analysis.bootstrap import Bootstrap
from sare_utils.analysis.energies import graded
from sare_utils.analysis.ranking import Ranking


def spearman(x: pd.Series, y: pd.Series) -> float:
    """The rank correlation of `x` and `y`, or NaN, shown as "undefined", if either is constant."""
    both = pd.DataFrame({"x": x, "y": y}).dropna()
    return both.corr("spearman").iloc[0, 1] if both.nunique().min() > 1 else np.nan


def share_between_states(steps: pd.DataFrame, column: str = "energy") -> np.ndarray:
    """Draws of eta squared: the share of a `column`'s variance among the `steps` that lies between states."""
    mean, values = Bootstrap(steps).mean, steps[column]
    members = [steps["state"] == state for state in steps["state"].unique()]
    overall = mean(values)
    between = np.nansum([mean(own) * (mean(values, where=own) - overall) ** 2 for own in members], axis=0)
    return between / (mean(values**2) - overall**2).clip(1e-12)


def extremes_at_the_ends(steps: pd.DataFrame, column: str = "energy") -> np.ndarray:
    """Draws of the share of a `column`'s two extreme means that the `steps`' first or last state holds."""
    mean, states = Bootstrap(steps).mean, np.unique(steps["state"])
    return _share_at_the_ends(np.array([mean(steps[column], where=steps["state"] == s) for s in states]))


def extremes_by_chance(steps: pd.DataFrame, shifts: int = 200) -> float:
    """That share when the energies are moved along to other `steps`, as a mean over so many `shifts`.

    It is more than 2 / K, because the last state is small, and a small group's mean strays furthest.
    """
    state, energy = pd.factorize(steps["state"], sort=True)[0], steps["energy"].to_numpy()
    offsets = np.random.default_rng(0).integers(1, len(steps), shifts)
    means = np.array([np.bincount(state, np.roll(energy, offset)) for offset in offsets]) / np.bincount(state)
    return float(_share_at_the_ends(means.T).mean())


def _share_at_the_ends(means: np.ndarray) -> np.ndarray:
    """`means` is (states, draws)."""
    extremes = [np.nanargmin(means, axis=0), np.nanargmax(means, axis=0)]
    return np.isin(extremes, [0, len(means) - 1]).mean(axis=0)


def low_endings(steps: pd.DataFrame, columns: list[str]) -> Ranking:
    """How well a low value in each of `columns`, in the last of a trace's `steps`, marks a wrong answer."""
    last = graded(steps).groupby("id").tail(1).dropna(subset=columns)
    return Ranking(~last["correct"], {column: -last[column] for column in columns}, last["problem_id"])
