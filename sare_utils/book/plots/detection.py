"""Figures of detectors and their scores."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve

from sare_utils.analysis.ranking import Estimate, Ranking
from sare_utils.book.plots.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    MARKERS,
    ORANGE,
    PURPLE,
    SERIES,
    grid,
    new_figure,
    one_legend,
)


def _colour(name: str) -> str:
    marks = {
        GREY: "shuffled|Flag",
        PURPLE: "^Ours|our suspect|p_wrong",
        GREEN: "SARE|^Low .*energy|lowest-energy",
    }
    return next((colour for colour, pattern in marks.items() if re.search(pattern, name)), INK)


def intervals(
    estimates: Mapping[str, Mapping[str, Estimate]], label: str, null: float | Mapping[str, float]
) -> Figure:
    """Dots with 95% intervals, in a panel for each group, beside a dashed line for no effect."""
    names = list(dict.fromkeys(name for group in estimates.values() for name in group))
    shared = {"sharey": True, "sharex": not isinstance(null, Mapping)}
    figure, panels = grid(estimates, label, "", height=0.35 + 0.18 * len(names), **shared)
    for axes, (title, group) in zip(panels, estimates.items(), strict=True):
        rows, colours = [names.index(name) for name in group], [_colour(name) for name in group]
        value, low, high, _ = np.array(list(group.values())).T
        axes.hlines(rows, low, high, colors=colours)
        axes.scatter(value, rows, c=colours, s=18, zorder=3)
        axes.axvline(null[title] if isinstance(null, Mapping) else null, color=GREY, ls="--", lw=1)
        axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
        axes.locator_params(axis="x", nbins=4)
    return figure


def precision_recall(rankings: Mapping[str, Ranking], names: Sequence[str]) -> Figure:
    """Curves of precision against recall for some detectors, above a dashed line for chance."""
    figure, panels = grid(rankings, "recall", "precision", sharex=True)
    recalls = np.linspace(0.05, 1, 96)
    for axes, ranking in zip(panels, rankings.values(), strict=True):
        for name, colour in zip(names, SERIES, strict=False):
            curves = [
                precision_recall_curve(ranking.wrong, row) for row in np.atleast_2d(ranking.scores[name])
            ]
            precisions = [
                np.interp(recalls, recall[::-1], precision[::-1]) for precision, recall, _ in curves
            ]
            axes.plot(recalls, np.mean(precisions, axis=0), color=colour, label=name)
        axes.axhline(ranking.wrong.mean(), color=GREY, ls="--", lw=1)
    one_legend(figure)
    return figure


def coefficients(weights: Mapping[str, pd.Series]) -> Figure:
    """A heat map of the detector's weight on each feature, for each run."""
    table = pd.DataFrame(weights).rename(index=lambda name: name.replace("_", " "))
    figure = new_figure(4)
    reach = max(table.abs().to_numpy().max(), 1e-9)
    colours = sns.blend_palette([BLUE, "white", ORANGE], as_cmap=True)
    axes = sns.heatmap(
        table, ax=figure.subplots(), cmap=colours, vmin=-reach, vmax=reach, annot=True, fmt="z.2f",
        cbar_kws={"label": "change in log odds"},
    )  # fmt: skip
    axes.set(xlabel="run", ylabel="feature")
    return figure


def split_spread(aurocs: Mapping[str, Sequence[float]]) -> Figure:
    """Rows of dots, one for the AUROC on each random split, with the published split ringed."""
    figure = new_figure(1.2 + 0.3 * len(aurocs))
    axes = figure.subplots()
    for row, (first, *others) in enumerate(aurocs.values()):
        axes.scatter(others, [row] * len(others), color=GREEN, alpha=0.45, lw=0, label="other splits")
        axes.scatter(first, row, s=70, facecolors="none", edgecolors=INK, label="the split in the tables")
    axes.axvline(0.5, color=GREY, ls="--", lw=1)
    axes.set(yticks=range(len(aurocs)), yticklabels=list(aurocs), ylim=(len(aurocs) - 0.5, -0.5))
    axes.set(xlabel="AUROC of SARE + count on the test fifth")
    one_legend(figure)
    return figure


def against_error_rate(scores: pd.DataFrame, error_rates: pd.Series, metric: str) -> Figure:
    """Scores against the share of wrong answers, with a line for flagging every answer."""
    figure = new_figure(3.2)
    axes, rates = figure.subplots(), np.linspace(0, 1, 101)
    axes.plot(
        rates, 2 * rates / (1 + rates) if metric == "F1" else rates, color=GREY, label="flag everything"
    )
    for (name, values), colour, marker in zip(scores.items(), SERIES, MARKERS, strict=False):
        axes.scatter(error_rates[values.index], values, color=colour, marker=marker, label=name, zorder=3)
    axes.set(xlabel="share of wrong answers", ylabel=metric)
    axes.legend()
    return figure


def reliability(bins: Mapping[str, pd.DataFrame]) -> Figure:
    """The share of wrong answers against the predicted chance, with a diagonal for perfect calibration."""
    figure, panels = grid(bins, "predicted chance of wrong", "share that is wrong", height=1.9, sharey=True)
    for axes, table in zip(panels, bins.values(), strict=True):
        axes.plot([0, 1], [0, 1], color=GREY, ls="--", lw=1)
        axes.plot("predicted", "observed", "o-", data=table, color=PURPLE, markersize=4)
    return figure
