"""The 12 numbers that describe a trace (the paper's 5.3)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from math import log
from statistics import median

import numpy as np
import pandas as pd

from sare_utils.analysis.options import FeatureFunction
from sare_utils.errors import SareError

ENERGY_FEATURES = ("mean", "median", "std", "range", "volatility", "peaks", "valleys")
STATE_FEATURES = (
    "cluster_entropy",
    "state_revisits",
    "unique_transitions",
    "transition_diversity",
    "top_state_ratio",
)


def energy_features(energies: Sequence[float] | np.ndarray) -> list[float]:
    """`ENERGY_FEATURES` of one trace. A trace with no steps has all zeros."""
    e = np.asarray(energies, float)
    if len(e) == 0:
        return [0.0] * len(ENERGY_FEATURES)
    change = np.diff(e)
    volatility = np.abs(change).mean() if len(change) else 0.0
    rises, falls = change > 0, change < 0
    peaks, valleys = (rises[:-1] & falls[1:]).sum(), (falls[:-1] & rises[1:]).sum()
    return [float(value) for value in (e.mean(), median(e), e.std(), np.ptp(e), volatility, peaks, valleys)]


@lru_cache(2**14)  # many traces take the same path, and every fold asks again
def state_features(states: tuple[int, ...]) -> tuple[float, ...]:
    """`STATE_FEATURES` of one trace. A trace with no steps has all zeros."""
    steps = len(states)
    if steps == 0:
        return (0.0,) * len(STATE_FEATURES)
    shares = [count / steps for count in Counter(states).values()]
    moves = len(set(pairwise(states)))
    entropy = sum(share * log(1 / share) for share in shares)
    return entropy, steps - len(shares), moves, moves / max(steps - 1, 1), max(shares)


def paper_features(steps: pd.DataFrame) -> dict[str, float]:
    """The paper's 12 features of one trace, from its `steps` in order, with their `energy` and `state`."""
    values = [*energy_features(steps["energy"].to_numpy()), *state_features(tuple(steps["state"]))]
    return dict(zip([*ENERGY_FEATURES, *STATE_FEATURES], values, strict=True))


def trace_features(steps: pd.DataFrame, features: FeatureFunction | None = None) -> pd.DataFrame:
    """A row of features for each trace, by id, from `steps` that have an `energy` and a `state`.

    `features` is a function from one trace's steps to a dict of numbers. By default it is the paper's 12.
    """
    by_trace = steps.sort_values("step", kind="stable").groupby("id", sort=False)
    return feature_table({trace: (features or paper_features)(own) for trace, own in by_trace})


def feature_table(rows: Mapping[object, Mapping[str, float]]) -> pd.DataFrame:
    """What a feature function gave for each trace, by id, as a table of finite numbers."""
    for row in rows.values():
        if not isinstance(row, Mapping | pd.Series) or len(row) == 0:
            raise SareError(f"features must return a dict of numbers, and returned {row!r}.")
    try:
        table = pd.DataFrame(list(rows.values()), index=list(rows)).astype(float)
    except (TypeError, ValueError) as error:
        raise SareError(f"features must return one number under each name: {error}") from error
    for name, column in table.items():
        if len(undefined := column.index[~np.isfinite(column)]):
            raise SareError(
                f"The feature {name} is missing or not finite for trace {undefined[0]}. "
                "It needs a value for every trace, also for one of a single step."
            )
    return table
