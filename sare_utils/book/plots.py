"""Figures that several chapters draw, and their layout.

A function that draws takes `ax`, by default the current axes, and returns it. None changes the style.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch

from sare_utils.analysis.bootstrap import Estimate
from sare_utils.analysis.methods import Method, colour_of, label_of
from sare_utils.book.distributions import boxes, mark_cropped, outlier_limit, violins
from sare_utils.book.style import BLUE, GREEN, GREY, INK, MARKERS, ORANGE, OUTCOMES, PURPLE, SERIES
from sare_utils.store.run import Run

__all__ = ["BLUE", "GREEN", "GREY", "INK", "ORANGE", "OUTCOMES", "PURPLE"]
__all__ += ["boxes", "mark_cropped", "outlier_limit", "violins"]
WIDTH = 6  # inches. At this width, a phone shows 11-point text at about 9.5 pixels.


def new_figure(height: float = 3) -> Figure:
    """An empty figure as wide as the page, and `height` inches high."""
    return Figure(figsize=(WIDTH, height), layout="constrained")


def panels(
    draw: Callable[..., Any],
    results: Mapping[Any, Any],
    *,
    height: float = 1.4,
    share: str = "",
    **options: Any,
) -> Figure:
    """A figure with a panel for each of `results`, drawn by `draw(result, ax=ax, **options)`.

    Results by run have a column for each model and a row for each dataset, if they fill most of that grid.
    Others are two abreast, under their keys. `height` is a row's, in inches. `share` is "x", "y" or "xy":
    the scales that panels share.
    """
    if not results:
        return new_figure()
    places = _places(list(results), most_models=2 if draw in (intervals, boxes, violins) else 3)
    rows, columns = (max(numbers) + 1 for numbers in zip(*places.values(), strict=True))
    figure = new_figure(1 + rows * height)
    grid = figure.subplots(rows, columns, squeeze=False, sharex="x" in share, sharey="y" in share)
    several_models = len({key.checkpoint for key in results if isinstance(key, Run)}) > 1
    for key, (row, column) in places.items():
        ax = grid[row, column]
        draw(results[key], ax=ax, **options)
        above = [other for other, place in places.items() if place[0] < row and place[1] == column]
        ax.set_title(_title(key, above[-1] if above else None, several_models), fontsize="medium")
        ax.tick_params(which="both", labelbottom=True)
        if (row, column - 1) not in places.values():
            ax.tick_params(which="both", labelleft=True)
    for place, ax in np.ndenumerate(grid):
        if place not in places.values():
            ax.remove()
    label_once(figure)
    return figure


def _places(keys: list[Any], most_models: int) -> dict[Any, tuple[int, int]]:
    if all(isinstance(key, Run) for key in keys):
        models = list(dict.fromkeys(run.checkpoint for run in keys))
        datasets = list(dict.fromkeys(run.dataset_title for run in keys))
        fills_the_grid = 3 * len(keys) >= 2 * len(models) * len(datasets)
        if 1 < len(models) <= most_models and len(keys) > len(models) and fills_the_grid:
            return {run: (datasets.index(run.dataset_title), models.index(run.checkpoint)) for run in keys}
    return {key: divmod(place, 2) for place, key in enumerate(keys)}


def _title(key: Hashable, above: Any, several_models: bool) -> str:
    """A model is named once, at the top of its column."""
    if not isinstance(key, Run):
        return str(key)
    if several_models and (above is None or above.checkpoint != key.checkpoint):
        return f"{key.model_title}\n{key.dataset_title}"
    return key.dataset_title


def label_once(figure: Figure) -> None:
    """Replace the axis labels and legends of a `figure`'s panels, which repeat, with one of each."""
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if legend := ax.get_legend():  # seaborn makes its own
            labels = [text.get_text() for text in legend.get_texts()]
            entries |= dict(zip(labels, legend.legend_handles, strict=True))
            legend.remove()
        for axis, place in ((ax.xaxis, figure.supxlabel), (ax.yaxis, figure.supylabel)):
            label = axis.get_label_text()
            if len(figure.axes) == 1:  # the figure's own label would be off its centre
                axis.set_label_text(label.replace("_", " "))
            elif label:
                place(label.replace("_", " "), fontsize=plt.rcParams["axes.labelsize"])
                axis.set_label_text("")
    if entries:
        abreast = max(1, 80 // (7 + max(map(len, entries))))  # about 80 letters fit across the page
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=abreast, frameon=False)


def by_dataset(results: Mapping[Run, Any]) -> dict[str, dict[str, Any]]:
    """`results` by run, as {dataset: {model: result}}, for a panel a dataset with every model in it."""
    grouped: dict[str, dict[str, Any]] = {}
    for run, result in results.items():
        grouped.setdefault(run.dataset_title, {})[run.model_title] = result
    return grouped


def intervals(
    estimates: Mapping[str, Mapping[Any, Estimate]],
    *,
    ax: Axes | None = None,
    label: str = "",
    null: float | None = None,
    rows: Iterable[Any] | None = None,
    series: Iterable[str] | None = None,
    colours: Mapping[Any, str] | None = None,
) -> Axes:
    """Dots with 95% intervals, from `estimates` as {series: {row: Estimate}}. A series is often a model.

    Each series has its own marker, and each row the colour of its method, unless `colours` gives another.
    `label` names the quantity, and `null` draws a dashed line. `rows` and `series` fix the order.
    """
    ax = ax or plt.gca()
    rows = list(dict.fromkeys(rows or (row for own in estimates.values() for row in own)))
    series = list(series or estimates)
    for place, (name, marker) in enumerate(zip(series, cycle(MARKERS))):
        # Every other series is hollow, since small shapes alone are hard to tell apart.
        dot: dict[str, Any] = {"marker": marker, "markersize": 4.5, "linestyle": "none"}
        if place % 2:
            dot |= {"markerfacecolor": "white", "markeredgewidth": 1}
        if len(series) > 1:
            ax.plot([], [], color=INK, label=name, **dot)
        offset = 0.8 * (place + 0.5) / len(series) - 0.4
        for row, estimate in estimates.get(name, {}).items():
            y, colour = rows.index(row) + offset, (colours or {}).get(row) or colour_of(row)
            ax.plot([estimate.low, estimate.high], [y, y], color=colour, linewidth=1.2)
            ax.plot(estimate.value, y, color=colour, **dot)
    if len(series) > 1:  # or a dot could belong to either of two rows
        ax.grid(False, axis="y")
        for y in range(0, len(rows), 2):
            ax.axhspan(y - 0.5, y + 0.5, color=GREY, alpha=0.12, linewidth=0, zorder=0)
    if null is not None:
        ax.axvline(null, color=GREY, linestyle="--", linewidth=1)
    ax.set(yticks=range(len(rows)), yticklabels=list(map(label_of, rows)), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xlabel(label)
    ax.locator_params(axis="x", nbins=4)
    return ax


def interval_panels(groups: Mapping[str, Mapping[str, Mapping[Any, Estimate]]], **options: Any) -> Figure:
    """A panel of `intervals` for each of `groups`, on one scale. `options` go to `intervals`."""
    series = list(dict.fromkeys(name for group in groups.values() for name in group))
    rows = options.pop("rows", None) or [
        row for group in groups.values() for own in group.values() for row in own
    ]
    height = 0.3 + len(set(rows)) * (0.12 + 0.08 * len(series))
    return panels(intervals, groups, height=height, share="xy", rows=rows, series=series, **options)


def depth_profiles(
    steps: Mapping[str, pd.DataFrame],
    *,
    ax: Axes | None = None,
    first_layer: int = 1,
    series: Iterable[str] | None = None,
) -> Axes:
    """The median depth profile of each table of `steps`, by name, in a band from its 5th to 95th percentile.

    `first_layer` is the number of the layer at which the profiles start. `series` lists the names of
    several panels, so that each keeps one colour.
    """
    ax = ax or plt.gca()
    colours = dict(zip(dict.fromkeys(series or steps), cycle(SERIES)))
    for name, table in steps.items():
        colour = colours[name]
        terms = np.maximum(np.array(table["depth_profile"].tolist()), 1e-7)
        low, median, high = np.quantile(terms, [0.05, 0.5, 0.95], axis=0)
        layers = first_layer + np.arange(len(median))
        ax.fill_between(layers, low, high, color=colour, alpha=0.15, linewidth=0)
        ax.plot(layers, median, color=colour, marker="o", markersize=2.5, label=name)
    ax.set(yscale="log", xlabel="layer $l$", ylabel="1 - CKA of layers $l$ and $l+1$")
    ax.locator_params(axis="x", integer=True)
    return ax


def gram_matrix(hidden_states: np.ndarray, *, ax: Axes | None = None) -> Axes:
    """The centred Gram matrix of (tokens, width) `hidden_states`: green where two tokens are alike."""
    ax = ax or plt.gca()
    centred = hidden_states - hidden_states.mean(axis=0)
    gram = centred @ centred.T
    reach = np.quantile(np.abs(gram), 0.97)
    ax.imshow(gram, cmap="PRGn", vmin=-reach, vmax=reach)
    ax.set(xticks=[], yticks=[], xlabel="token")
    return ax


def one_step(layers: list[np.ndarray], terms: np.ndarray) -> Figure:
    """A step's `gram_matrix` at five of its `layers`, each tied to its place among bars for the `terms`."""
    figure, depth = new_figure(3.7), len(layers)
    shown = np.unique(np.clip([1, 2, (depth + 1) // 2, depth - 1, depth], 1, depth))
    grid = figure.add_gridspec(2, len(shown), height_ratios=[1, 1.35], hspace=0.12)
    squares = [figure.add_subplot(grid[0, place]) for place in range(len(shown))]
    ax = figure.add_subplot(grid[1, :])
    for square, layer in zip(squares, shown, strict=True):
        gram_matrix(layers[layer - 1], ax=square).set(title=f"layer {layer}", xlabel="")
        tie = ConnectionPatch((0.5, 0), (layer, 1), square.transAxes, ax.get_xaxis_transform(), color=GREY)
        figure.add_artist(tie)
        ax.axvline(layer, color=GREY, linewidth=0.6)
    squares[0].set_ylabel("tokens")
    ax.bar(np.arange(1, depth) + 0.5, terms, color=GREEN)
    ax.set(xlabel="layer", ylabel="change between\ntwo layers", xlim=(0.5, depth + 0.5), xticks=shown)
    ax.grid(False)
    note, blank = f"energy = sum of the bars = {terms.sum():.2f}", {"facecolor": "white", "linewidth": 0}
    ax.text(0.5, 0.75, note, transform=ax.transAxes, ha="center", bbox=blank)
    return figure


def against_error_rate(
    scores: pd.DataFrame, error_rates: pd.Series, metric: str, *, ax: Axes | None = None
) -> Axes:
    """Each column of `scores`, of the `metric` F1 or AUPRC, against `error_rates`, beside flagging all."""
    ax, rates = ax or plt.gca(), np.linspace(0, 1, 101)
    flagging_all = 2 * rates / (1 + rates) if metric == "F1" else rates
    ax.plot(rates, flagging_all, color=GREY, label=Method.FLAG_EVERYTHING.label)
    for (method, values), marker in zip(scores.items(), cycle(MARKERS)):
        ax.plot(error_rates[values.index], values, marker, color=colour_of(method), label=label_of(method))
    ax.set(xlabel="share of wrong answers", ylabel=metric)
    ax.legend()
    return ax


def outcomes(table: pd.DataFrame) -> pd.Series:
    """Whether each row of a `table` is right, wrong or not graded: the keys of the palette `OUTCOMES`."""
    return table["correct"].map({True: "right", False: "wrong"}).fillna("not graded").rename("answer")


def plain_log(axis: Any) -> None:
    """Label a logarithmic `axis`, such as `ax.xaxis`, with plain numbers."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}".startswith("3") else "")
    axis.set_tick_params(which="both", length=0, pad=5)  # so that both kinds of label are in line
