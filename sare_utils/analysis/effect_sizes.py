"""Effect sizes for the paper's first research question. Each resamples whole traces.

A function named for a statistic gives its draws: the value on the data, and then on each resample.
"""

import numpy as np
import pandas as pd

from sare_utils.analysis.ranking import Ranking, resampled_weights
from sare_utils.errors import CannotCompute
from sare_utils.store.run import Run


def measured_steps(run: Run) -> pd.DataFrame:
    """Steps that have an energy, with `tokens_so_far`, two more views of energy, and their labels."""
    steps = run.steps.assign(tokens_so_far=run.steps.groupby("id")["n_tokens"].cumsum())
    steps = steps.dropna(subset="energy")
    if len(steps) < 3 or steps["energy"].nunique() < 2:
        raise CannotCompute(f"it needs 3 measured steps that differ, and has {len(steps)}")
    labelled = steps.merge(run.traces[["id", "problem_id", "correct", "parsed"]], on="id")
    return labelled.assign(
        energy_beyond_length=beyond_length(labelled["energy"], labelled["n_tokens"]),
        energy_rank=labelled["energy"].rank(pct=True),
    )


def graded(steps: pd.DataFrame) -> pd.DataFrame:
    """The steps of traces that gave an answer, and whose answer is known to be right or wrong."""
    return steps[steps["parsed"] & steps["correct"].notna()].astype({"correct": bool})


def beyond_length(energy: pd.Series, n_tokens: pd.Series) -> pd.Series:
    """What is left of energy after the best parabola in log length."""
    powers = np.vander(np.log(n_tokens.to_numpy(float)), 3)
    return energy - powers @ np.linalg.lstsq(powers, energy.to_numpy(float))[0]


def spearman(x: pd.Series, y: pd.Series) -> float:
    """Rank correlation, or NaN, which a table shows as "undefined", if either side is constant."""
    both = pd.DataFrame({"x": x, "y": y}).dropna()
    return both.corr("spearman").iloc[0, 1] if both.nunique().min() > 1 else np.nan


def resampled_sums(steps: pd.DataFrame, values: pd.DataFrame | pd.Series) -> np.ndarray:
    """(columns, draws): the sum of each column over the steps. A question's traces are drawn together."""
    totals = pd.DataFrame(values).astype(float).groupby(steps["problem_id"].to_numpy(), sort=False).sum()
    return totals.to_numpy().T @ resampled_weights(totals.index.to_numpy())


def mean_of(steps: pd.DataFrame, values: pd.Series) -> np.ndarray:
    total, count = resampled_sums(steps, pd.DataFrame({"total": values, "count": 1}))
    return total / count


def _state_means(steps: pd.DataFrame, column: str) -> tuple[np.ndarray, np.ndarray]:
    member = pd.get_dummies(steps["state"])
    counts = resampled_sums(steps, member)
    return resampled_sums(steps, member.mul(steps[column], axis=0)) / counts.clip(1), counts


def share_between_states(steps: pd.DataFrame, column: str = "energy") -> np.ndarray:
    """Eta squared: the share of the variance that lies between the states."""
    means, counts = _state_means(steps, column)
    shares = counts / counts.sum(0)
    overall = (shares * means).sum(0)
    variance = mean_of(steps, steps[column] ** 2) - overall**2
    return (shares * (means - overall) ** 2).sum(0) / variance.clip(1e-12)


def extremes_at_the_ends(steps: pd.DataFrame, column: str = "energy") -> np.ndarray:
    """Of the highest and the lowest mean energy, the share that belongs to the first or the last state."""
    means, counts = _state_means(steps, column)
    return _share_at_the_ends(np.where(counts > 0, means, np.nan))


def extremes_by_chance(steps: pd.DataFrame, shifts: int = 200) -> float:
    """The same share, when the energies are moved along to other steps.

    It is more than 2 / K, because the last state is small, and a small group's mean strays furthest.
    """
    state, energy = pd.factorize(steps["state"], sort=True)[0], steps["energy"].to_numpy()
    offsets = np.random.default_rng(0).integers(1, len(steps), shifts)
    means = np.array([np.bincount(state, np.roll(energy, offset)) for offset in offsets]) / np.bincount(state)
    return float(_share_at_the_ends(means.T).mean())


def _share_at_the_ends(means: np.ndarray) -> np.ndarray:
    return np.isin([np.nanargmin(means, 0), np.nanargmax(means, 0)], [0, len(means) - 1]).mean(0)


def low_energy(rows: pd.DataFrame, columns: list[str]) -> Ranking:
    """How well a low value in each column picks out the wrong answers, given a graded row for each trace."""
    rows = rows.dropna(subset=columns)
    scores = {column: -rows[column].to_numpy(float) for column in columns}
    return Ranking(~rows["correct"].to_numpy(bool), scores, rows["problem_id"].to_numpy())


def last_steps(steps: pd.DataFrame) -> pd.DataFrame:
    return graded(steps).sort_values("step", kind="stable").groupby("id").tail(1).sort_index()
