"""Intervals from a few dozen traces, where a percentile bootstrap is too narrow."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from scipy import stats

from sare_utils.analysis.bootstrap import Estimate
from sare_utils.errors import CannotCompute

FEWEST_GROUPS, MOST_GROUPS = 5, 40


def question_groups(rows: pd.DataFrame) -> np.ndarray:
    """A number for each of the `rows`: that of its question, or of one of 40 groups if there are more."""
    return pd.factorize(rows["problem_id"])[0] % MOST_GROUPS


def jackknife[K](
    statistic: Callable[[pd.DataFrame], Mapping[K, float]], rows: pd.DataFrame
) -> dict[K, Estimate]:
    """Each number that `statistic(rows)` gives, with a 95% interval and a p-value against 0.

    The statistic is computed again without each question in turn, and the interval is Student's t on the
    spread of those values. So it covers any fitting that the statistic does. It does not suit a median.
    """
    groups = question_groups(rows)
    if (count := len(np.unique(groups))) < FEWEST_GROUPS:
        raise CannotCompute(f"an interval needs {FEWEST_GROUPS} questions, and there are {count}")
    whole = dict(statistic(rows))
    parts = [dict(statistic(rows[groups != group])) for group in range(count)]
    values = np.array(list(whole.values()), float)
    without_one = np.array([[part.get(name, np.nan) for name in whole] for part in parts], float)
    errors = np.sqrt((count - 1) * without_one.var(axis=0))
    margins = stats.t.ppf(0.975, count - 1) * errors
    p_values = np.nan_to_num(2 * stats.t.sf(np.abs(values) / np.maximum(errors, 1e-9), count - 1), nan=1)
    columns = np.column_stack([values, values - margins, values + margins, p_values])
    return {name: Estimate(*row) for name, row in zip(whole, columns.tolist(), strict=True)}
