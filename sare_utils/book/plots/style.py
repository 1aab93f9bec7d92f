"""One style, in seaborn's colour-blind palette. Right is always blue, wrong orange, and energy green."""

from collections.abc import Iterable, Sized
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PURPLE, GREY, INK = "#0173b2", "#de8f05", "#029e73", "#cc78bc", "#949494", "#333333"
OUTCOMES = {"right": BLUE, "wrong": ORANGE, "not graded": GREY}
SERIES = [GREEN, INK, PURPLE, "#56b4e9", "#ca9161", GREY]
MARKERS = "os^Dv*"


def new_figure(height: float) -> Figure:
    sns.set_theme(style="whitegrid", font_scale=0.85, rc={"grid.color": "#ececec", "pdf.fonttype": 42})
    return Figure(figsize=(7.5, height), layout="constrained")


def grid(
    labels: Iterable[str], x: str, y: str, height: float = 2.1, **shared: Any
) -> tuple[Figure, list[Any]]:
    """A titled panel for each label, up to three abreast."""
    titles = list(labels)
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = ceil(len(titles) / columns)
    figure = new_figure(0.8 + rows * height)
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes in panels[len(titles) :]:
        axes.remove()
    for place, (axes, title) in enumerate(zip(panels, titles, strict=False)):
        is_lowest = place + columns >= len(titles)
        axes.set(
            title=title.replace(" on ", "\non "), xlabel=x * is_lowest, ylabel=y * (place % columns == 0)
        )
        axes.tick_params(labelbottom=True)
    return figure, panels[: len(titles)]


def one_legend(figure: Figure) -> None:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    figure.legend([*entries.values()], [*entries], loc="outside upper center", ncols=3, frameon=False)


def outcomes(table: pd.DataFrame) -> pd.Series:
    return table["correct"].map({True: "right", False: "wrong"}).fillna("not graded").rename("answer")


def state_colours(states: Sized) -> Any:
    return sns.color_palette("viridis", len(states))


def plain_log(axis: Any) -> None:
    """Label a logarithmic axis with plain numbers."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] == "3" else "")


def band(axes: Any, x: np.ndarray, values: np.ndarray, colour: str, label: str) -> None:
    """The median of each column of `values`, with its 5th to 95th percentile shaded."""
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95], axis=0)
    axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    axes.plot(x, median, color=colour, marker="o", markersize=2.5, label=label)
