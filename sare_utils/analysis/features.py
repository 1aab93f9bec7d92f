"""The 12 numbers that describe a trace (the paper's 5.3)."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import log
from statistics import median

import numpy as np
import pandas as pd

ENERGY_FEATURES = ("mean", "median", "std", "range", "volatility", "peaks", "valleys")
STATE_FEATURES = (
    "cluster_entropy", "state_revisits", "unique_transitions", "transition_diversity", "top_state_ratio",
)  # fmt: skip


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


def trace_features(steps: pd.DataFrame) -> pd.DataFrame:
    """All 12 for each trace, by id, from steps with `energy` and `state`."""
    rows = {
        trace: [*energy_features(own["energy"].to_numpy()), *state_features(tuple(own["state"]))]
        for trace, own in steps.sort_values("step", kind="stable").groupby("id", sort=False)
    }
    return pd.DataFrame.from_dict(rows, orient="index", columns=[*ENERGY_FEATURES, *STATE_FEATURES])
