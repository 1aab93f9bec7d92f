"""Whether predicted chances of being wrong can be taken at their word."""

import numpy as np
import pandas as pd

BINS = 10


def reliability(wrong: np.ndarray, chances: np.ndarray) -> pd.DataFrame:
    """For ten bins of equal size: the mean predicted chance, the share that is wrong, and the traces."""
    bins = np.array_split(np.argsort(chances, kind="stable"), min(BINS, len(wrong)))
    rows = [(chances[held].mean(), wrong[held].mean(), len(held)) for held in bins]
    return pd.DataFrame(rows, columns=["predicted", "observed", "traces"])


def calibration_error(wrong: np.ndarray, chances: np.ndarray) -> float:
    """The expected calibration error: the mean gap between predicted and observed, over the bins."""
    bins = reliability(wrong, chances)
    return float(np.average((bins["predicted"] - bins["observed"]).abs(), weights=bins["traces"]))


def error_from_noise(chances: np.ndarray) -> float:
    """The calibration error that these chances would show if they were exactly right."""
    outcomes = np.random.default_rng(0).random((100, len(chances))) < chances
    return float(np.mean([calibration_error(wrong, chances) for wrong in outcomes]))


def precision_at(wrong: np.ndarray, chances: np.ndarray, budget: float) -> float:
    """The share that is wrong, among the `budget` of traces that look worst."""
    return float(wrong[np.argsort(-chances, kind="stable")[: max(1, round(budget * len(wrong)))]].mean())
