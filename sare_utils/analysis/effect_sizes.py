"""Effect sizes for the paper's first research question. `steps` are `measured_steps` with a `state`.

Each is of one `column` of the steps, and leaves out those that have no value there.
"""

import numpy as np
import pandas as pd

from sare_utils.analysis.bootstrap import Bootstrap, resampled_weights
from sare_utils.analysis.energies import graded
from sare_utils.analysis.ranking import Ranking

RANGE = (0.05, 0.95)  # the quantiles that bound a model's range


def spearman(x: pd.Series, y: pd.Series) -> float:
    """The rank correlation of `x` and `y`, or NaN, shown as "undefined", if either is constant."""
    both = pd.DataFrame({"x": x, "y": y}).dropna()
    return both.corr("spearman").iloc[0, 1] if both.nunique().min() > 1 else np.nan


def share_between(steps: pd.DataFrame, column: str = "energy", by: str = "state") -> np.ndarray:
    """Draws of eta squared: the share of a `column`'s variance that lies between the `steps`' groups `by`."""
    steps = steps.dropna(subset=column)
    mean, values = Bootstrap(steps).mean, steps[column] - steps[column].mean()
    members = [steps[by] == group for group in steps[by].unique()]
    overall = mean(values)
    between = np.nansum([mean(own) * (mean(values, where=own) - overall) ** 2 for own in members], axis=0)
    return between / (mean(values**2) - overall**2).clip(1e-12)


def jump_ratio(steps: pd.DataFrame, column: str = "energy") -> np.ndarray:
    """Draws of a `column`'s mean jump where the `steps` change state, over its mean jump elsewhere."""
    before = steps.groupby("id")[[column, "state"]].shift()
    moves = steps.assign(
        jump=(steps[column] - before[column]).abs(), changes=steps["state"] != before["state"]
    )
    moves = moves.dropna(subset="jump")
    mean = Bootstrap(moves).mean
    return mean(moves["jump"], where=moves["changes"]) / mean(moves["jump"], where=~moves["changes"]).clip(
        1e-12
    )


def extremes_at_the_ends(
    steps: pd.DataFrame, column: str = "energy", by: str = "state"
) -> tuple[np.ndarray, np.ndarray]:
    """How often a trace's highest or lowest value of a `column` lies in its first or last stage.

    Its `steps` are in one stage if they agree in `by`. Gives the draws of that share, and of the share of
    steps in those stages, which is what chance would give. A trace with no middle stage is left out.
    """

    def is_either(name: str, one: str, other: str) -> pd.Series:
        of_trace = steps.groupby("id")[name].transform
        return (steps[name] == of_trace(one)) | (steps[name] == of_trace(other))

    steps = steps.dropna(subset=column)
    at_an_end = is_either(by, "first", "last")
    of_extremes = at_an_end.astype(float).where(is_either(column, "min", "max"))
    traces = pd.DataFrame({"found": of_extremes, "by_chance": at_an_end})
    traces = traces.groupby([steps["problem_id"], steps["id"]]).mean().reset_index().query("by_chance < 1")
    mean = Bootstrap(traces).mean
    return mean(traces["found"]), mean(traces["by_chance"])


def last_steps(steps: pd.DataFrame) -> pd.DataFrame:
    """The last of each trace's `steps`."""
    return steps.groupby("id").tail(1)


def late_states(steps: pd.DataFrame) -> pd.DataFrame:
    """Those `steps` that are in the last states, counting back until they hold a quarter of all steps."""
    return steps[steps["state"] >= steps["state"].quantile(0.75, interpolation="lower")]


def low_energy(steps: pd.DataFrame, column: str = "energy") -> Ranking:
    """How well a low mean of a `column`, over the given `steps` of a trace, marks it as wrong."""
    traces = graded(steps).groupby(["problem_id", "id", "correct"], as_index=False)[column].mean().dropna()
    return Ranking(~traces["correct"], {column: -traces[column]}, traces["problem_id"])


def range_width(steps: pd.DataFrame, column: str = "energy") -> np.ndarray:
    """Draws of the distance from a `column`'s 5th percentile among the `steps` to its 95th."""
    steps = steps.dropna(subset=column)
    steps = steps.sort_values(column, kind="stable")
    below = resampled_weights(steps["problem_id"]).cumsum(axis=0)
    low, high = (steps[column].to_numpy()[(below < share * below[-1]).sum(axis=0)] for share in RANGE)
    return high - low


def shuffled_width_ratio(one: pd.DataFrame, other: pd.DataFrame, column: str, shuffles: int = 100) -> float:
    """The wider range of a `column` over the narrower, when traces are dealt at random to two models.

    `one` and `other` are the models' steps. It is the mean over so many `shuffles`. Each model's median is
    taken off first, or a gap between the two would pass for width.
    """
    parts = [steps[["id"]].assign(value=steps[column] - steps[column].median()) for steps in (one, other)]
    both = pd.concat(parts, keys=[0, 1], names=["model", None]).dropna().reset_index("model")
    trace = both.groupby(["model", "id"]).ngroup().to_numpy()
    models = np.tile(both.groupby(trace)["model"].first(), (shuffles, 1))
    dealt = np.random.default_rng(0).permuted(models, axis=1)[:, trace]
    values = both["value"].to_numpy()
    widths = [[np.ptp(np.quantile(values[row == model], RANGE)) for model in (0, 1)] for row in dealt]
    return float(np.mean(np.max(widths, axis=1) / np.min(widths, axis=1).clip(1e-12)))
