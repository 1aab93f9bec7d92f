"""Figures of traces and of their steps' energy."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sare_utils.book.plots.style import (
    GREEN,
    GREY,
    INK,
    MARKERS,
    OUTCOMES,
    SERIES,
    band,
    grid,
    new_figure,
    one_legend,
    outcomes,
    plain_log,
)

Tables = Mapping[str, pd.DataFrame]


def lengths(traces: Tables) -> Figure:
    """Histograms of the traces' lengths in tokens, for right and wrong answers."""
    figure, panels = grid(traces, "tokens in the trace", "traces")
    for axes, table in zip(panels, traces.values(), strict=True):
        edges = np.histogram_bin_edges(table["n_tokens"], 24)
        for outcome, own in table.groupby(outcomes(table))["n_tokens"]:
            axes.hist(own, edges, histtype="step", linewidth=1.6, color=OUTCOMES[outcome], label=outcome)
    one_legend(figure)
    return figure


def one_step(layers: list[np.ndarray], terms: np.ndarray) -> Figure:
    """One step's Gram matrices at six depths, above bars for how much each layer changes them."""
    figure, depth = new_figure(3.9), len(layers)
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=[1, 1.25]).flat
    shown = np.unique(np.linspace(1, depth, 6).round().astype(int))
    for axes, layer in zip(top.subplots(1, len(shown)), shown, strict=True):
        centred = layers[layer - 1] - layers[layer - 1].mean(0)
        gram = centred @ centred.T
        reach = np.quantile(np.abs(gram), 0.97)
        axes.imshow(gram, cmap="PRGn", vmin=-reach, vmax=reach)
        axes.set(
            title=f"layer {layer}", xticks=[], yticks=[], xlabel="token", ylabel="token" * (layer == 1).item()
        )
    axes = bottom.subplots()
    axes.bar(np.arange(1, depth), terms, color=GREEN)
    axes.set(xlabel="layer $l$", ylabel="change to layer $l+1$\n(1 - CKA)")
    axes.locator_params(axis="x", integer=True)
    note = f"the bars add up to the step's energy: {terms.sum():.2f}"
    axes.text(0.5, 0.85, note, transform=axes.transAxes, ha="center", fontsize=11)
    return figure


def _terms(steps: pd.DataFrame) -> np.ndarray:
    return np.maximum(np.array(steps["depth_profile"].tolist()), 1e-7)


def depth_profiles(steps: Tables, first_layer: int = 1) -> Figure:
    """Lines of one minus CKA against the layer, on a logarithmic scale."""
    figure, panels = grid(steps, "layer $l$", "1 - CKA of $l$ and $l+1$", sharey=True)
    for axes, table in zip(panels, steps.values(), strict=True):
        terms = _terms(table)
        band(axes, first_layer + np.arange(terms.shape[1]), terms, GREEN, "median step")
        axes.set_yscale("log")
        axes.locator_params(axis="x", integer=True)
    return figure


def ranges(steps: Tables, printed: Mapping[str, tuple[float, float]]) -> Figure:
    """Each model's range of energies beside those in the paper, and its energy layer by layer."""
    figure = new_figure(3.3)
    left, right = figure.subplots(1, 2)
    for row, ((model, table), colour) in enumerate(zip(steps.items(), cycle(SERIES))):
        least, low, high, most = table["energy"].quantile([0, 0.05, 0.95, 1]).clip(1e-6)
        left.hlines([row, row], [least, low], [most, high], colors=colour, linewidths=[1, 7])
        terms = _terms(table)
        band(right, np.linspace(0, 1, terms.shape[1]), terms, colour, model)
    left.hlines(
        len(steps) + np.arange(len(printed)), *np.array([*printed.values()]).T, colors=GREY, linewidth=7
    )
    names = [*steps, *(f"{model}, as printed" for model in printed)]
    left.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    left.set(xscale="log", xlabel="energy of a step")
    plain_log(left.xaxis)
    right.set(yscale="log", xlabel="depth, from first term to last", ylabel="1 - CKA")
    one_legend(figure)
    return figure


def short_step_bias(cka: pd.DataFrame) -> Figure:
    """CKA of unrelated random states against the number of tokens, plain and debiased."""
    figure = new_figure(2.6)
    axes = figure.subplots()
    for (name, values), colour, marker in zip(cka.items(), SERIES, MARKERS, strict=False):
        axes.plot(values, color=colour, marker=marker, label=name)
    axes.set(xscale="log", xlabel="tokens in the step", ylabel="CKA of unrelated states")
    plain_log(axes.xaxis)
    axes.legend()
    return figure


def energy_against_length(steps: Tables) -> Figure:
    """Scatter plots of each step's energy against its length, with the median debiased energy."""
    figure, panels = grid(steps, "tokens in the step", "energy", sharey=True, sharex=True)
    for axes, table in zip(panels, steps.values(), strict=True):
        axes.scatter(table["n_tokens"], table["energy"], s=4, alpha=0.2, color=GREEN, lw=0, rasterized=True)
        deciles = table["n_tokens"].rank(pct=True).mul(10).apply(np.ceil)
        medians = table.groupby(deciles)[["n_tokens", "energy", "energy_debiased"]].median()
        axes.plot("n_tokens", "energy", data=medians, color=INK, label="median, as published")
        axes.plot("n_tokens", "energy_debiased", "--", data=medians, color=INK, label="median, debiased")
        axes.set_xscale("log")
        plain_log(axes.xaxis)
    panels[0].set_ylim(0, 1.5 * max(table["energy"].quantile(0.95) for table in steps.values()))
    one_legend(figure)
    return figure


def rounding(study: pd.DataFrame) -> Figure:
    """A scatter plot of each step's error in bfloat16 against the size of its largest state."""
    figure = new_figure(2.8)
    axes = figure.subplots()
    error = 100 * (study["energy_bfloat16"] / study["energy"] - 1).abs()
    axes.scatter(study["norm_ratio"], error.clip(1e-3), s=14, alpha=0.6, color=GREEN, lw=0)
    axes.set(xscale="log", yscale="log", ylabel="error in energy (%)")
    axes.set(xlabel="longest state in the step over the median one, in the layer where that is most")
    plain_log(axes.xaxis)
    axes.yaxis.set_major_formatter("{x:g}")
    return figure


def economies(table: pd.DataFrame) -> Figure:
    """Each economy's error against its share of the cost of the Gram matrices."""
    figure = new_figure(2.9)
    axes = figure.subplots()
    for (family, own), colour, marker in zip(table.groupby(level=0), SERIES, MARKERS, strict=False):
        points = own[["cost, %", "median error, %"]].to_numpy(float)
        axes.plot(*points.T, color=colour, marker=marker, label=family)
        for name, point in zip(own.index.get_level_values(1), points, strict=True):
            axes.annotate(name, point, xytext=(5, 5), textcoords="offset points")
    axes.set(
        xlabel="cost of the Gram matrices (% of the full cost)", ylabel="median error (%)", xlim=(0, 100)
    )
    axes.margins(y=0.15)
    axes.legend()
    return figure
