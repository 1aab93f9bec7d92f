"""Distributions that cannot mislead: groups show their counts, small ones their points, and crops a mark."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy.stats import gaussian_kde

from sare_utils.book.style import GREEN, GREY, INK, OUTCOMES

TOO_FEW_FOR_A_SHAPE = 20
_MARGIN = 0.2  # of the axis, past the limit, for the marks of cropped values


def outlier_limit(values: ArrayLike) -> float | None:
    """Where to crop `values`: four interquartile ranges above the upper quartile. None if none lies past."""
    known = pd.Series(np.ravel(values), dtype=float).dropna()
    low, high = known.quantile([0.25, 0.75])
    limit = high + 4 * (high - low)
    return float(limit) if high > low and known.max() > limit else None


def mark_cropped(values: ArrayLike, limit: float | None, *, ax: Axes | None = None) -> Axes:
    """Crop the x axis at `limit`, unless that is None, and say how many of the `values` lie past it."""
    ax, numbers = ax or plt.gca(), np.asarray(values, float)
    if limit is not None:
        ax.set_xlim(right=limit)
        if len(past := numbers[numbers > limit]):
            note = f"{len(past):,} more, up to {past.max():.3g} →"
            ax.text(0.99, 0.97, note, transform=ax.transAxes, ha="right", va="top", fontsize=10)
    return ax


def boxes(
    table: pd.DataFrame,
    value: str = "energy",
    by: str = "state",
    *,
    ax: Axes | None = None,
    order: Iterable[Any] | None = None,
    limit: float | None = None,
    colour: str = GREEN,
) -> Axes:
    """A box in one `colour` for the column `value` in each group `by` another column of the `table`.

    Groups are rows, in this `order`, with their counts on the right. One of under 20 is drawn as points.
    Values past `limit` are counted in a grey band at the edge, and still shape their box.
    """
    ax, groups = ax or plt.gca(), _groups(table, value, by, order)
    for row, values in enumerate(groups.values()):
        if len(values) < TOO_FEW_FOR_A_SHAPE:
            _points(ax, values, row, colour, limit)
        else:
            _box(ax, values, row, colour, limit)
        _count_cropped(ax, values, row, limit)
    _frame(ax, groups, [f"{len(values):,}" for values in groups.values()], "count", limit)
    ax.set(xlabel=value, ylabel=by)
    return ax


def violins(
    table: pd.DataFrame,
    value: str = "energy",
    by: str = "state",
    *,
    ax: Axes | None = None,
    order: Iterable[Any] | None = None,
    limit: float | None = None,
) -> Axes:
    """As `boxes`, for a `table`'s column `value`, `by` groups in this `order`, cropped at `limit`.

    Each row is a violin, with right answers above and wrong ones below, by the column `correct`.
    A line marks each half's median. Rows that are not graded are left out.
    """
    ax, graded = ax or plt.gca(), table.dropna(subset="correct")
    groups = _groups(graded, value, by, _groups(table, value, by, order))
    is_right = graded["correct"].astype(bool)
    right, wrong = (_groups(graded[kept], value, by, groups) for kept in (is_right, ~is_right))
    for outcome, halves, side in (("right", right, -1), ("wrong", wrong, 1)):
        ax.fill([], [], color=OUTCOMES[outcome], label=f"{outcome} answer")
        for row, values in enumerate(halves.values()):
            _half_violin(ax, values, row, side, OUTCOMES[outcome], limit)
    for row, values in enumerate(groups.values()):
        _count_cropped(ax, values, row, limit)
    counts = [f"{len(right[name]):,} / {len(wrong[name]):,}" for name in groups]
    _frame(ax, groups, counts, "right / wrong", limit)
    ax.set(xlabel=value, ylabel=by)
    return ax


def _groups(table: pd.DataFrame, value: str, by: str, order: Iterable[Any] | None) -> dict[Any, np.ndarray]:
    found = {name: own.dropna().to_numpy(float) for name, own in table.groupby(by, observed=True)[value]}
    return {name: found.get(name, np.empty(0)) for name in (found if order is None else order)}


def _within(values: np.ndarray, limit: float | None) -> np.ndarray:
    return values if limit is None else values[values <= limit]


def _points(ax: Axes, values: np.ndarray, y: float, colour: str, limit: float | None, size: int = 4) -> None:
    if len(shown := _within(values, limit)):
        ax.plot(shown, np.full(len(shown), y), "o", color=colour, markersize=size, alpha=0.6, mew=0)


def _box(ax: Axes, values: np.ndarray, row: int, colour: str, limit: float | None) -> None:
    """Tukey's: whiskers reach the last value within 1.5 interquartile ranges of the box."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    is_near = np.abs(values - (low + high) / 2) <= 2 * (high - low)
    ends = [values[is_near].min(), low, median, high, values[is_near].max()]
    least, low, median, high, most = np.clip(ends, None, np.inf if limit is None else limit)
    top, bottom = row - 0.3, row + 0.3
    ax.plot([least, low, np.nan, high, most], [row] * 5, color=colour, linewidth=1)
    ax.fill([low, high, high, low], [top, top, bottom, bottom], facecolor=(colour, 0.2), edgecolor=colour)
    ax.plot([median, median], [top, bottom], color=INK, linewidth=1.5, solid_capstyle="butt")
    _points(ax, values[~is_near], row, colour, limit, size=2)


def _half_violin(ax: Axes, values: np.ndarray, row: int, side: int, colour: str, limit: float | None) -> None:
    shown = _within(values, limit)
    if len(shown) < TOO_FEW_FOR_A_SHAPE or np.ptp(shown) == 0:
        _points(ax, values, row + 0.2 * side, colour, limit)
        return
    grid = np.linspace(shown.min(), shown.max(), 60)
    density = gaussian_kde(shown)(grid)
    edge, median = row + 0.46 * side * density / density.max(), min(np.median(values), grid[-1])
    ax.fill([grid[0], *grid, grid[-1]], [row, *edge, row], color=colour, alpha=0.8, linewidth=0)
    ax.plot([median, median], [row, np.interp(median, grid, edge)], color=INK, lw=1, solid_capstyle="butt")


def _count_cropped(ax: Axes, values: np.ndarray, row: int, limit: float | None) -> None:
    if count := len(values) - len(_within(values, limit)):
        place = ax.get_yaxis_transform()
        ax.text(0.985, row, f"→{count:,}", transform=place, ha="right", va="center_baseline", fontsize=10)


def _frame(
    ax: Axes, groups: dict[Any, np.ndarray], counts: Sequence[str], counted: str, limit: float | None
) -> None:
    rows = range(len(groups))
    ax.set(yticks=rows, yticklabels=list(map(str, groups)), ylim=(max(len(groups), 1) - 0.5, -0.5))
    ax.grid(False, axis="y")
    ax.locator_params(axis="x", nbins=4)
    # Texts, and not a second axis, which would double the time to draw.
    beside: dict[str, Any] = {
        "xycoords": ax.get_yaxis_transform(),
        "xytext": (4, 0),
        "textcoords": "offset points",
    }
    for row, count in enumerate(counts):
        ax.annotate(count, (1, row), va="center_baseline", fontsize=10, **beside)
    ax.annotate(counted, (1, -0.5), va="bottom", fontsize=10, style="italic", annotation_clip=False, **beside)
    if limit is not None:
        # Panels that share the axis are drawn one by one, and each must keep the others' values in view.
        least = min(limit, *(other.dataLim.x0 for other in ax.get_shared_x_axes().get_siblings(ax)))
        reach = (limit - least) or 1
        edge = limit + reach * _MARGIN / (1 - _MARGIN)
        ax.axvspan(limit, edge, color=GREY, alpha=0.2, linewidth=0)
        ticks = np.array(MaxNLocator(4).tick_values(least, limit))
        ax.set_xticks(ticks[ticks <= limit])
        ax.set_xlim(least - 0.04 * reach, edge)
