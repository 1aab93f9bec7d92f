"""The book's figures. Right is always blue, and wrong orange."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from sare_utils.metrics import METRICS, Estimate, Ranking

BLUE, ORANGE, GREEN, GREY = "#0173b2", "#de8f05", "#029e73", "#777777"
OUTCOMES = {"right": BLUE, "wrong": ORANGE}


def _panels(title: str, count: int = 1, height: float = 3.2, **options: Any) -> tuple[Figure, Any]:
    sns.set_theme(style="whitegrid", font_scale=0.9, rc={"grid.color": "#e8e8e8"})
    figure = Figure(figsize=(8, height), layout="constrained")
    figure.suptitle(title, fontsize=11)
    return figure, figure.subplots(1, count, **options)


def _outcomes(table: pd.DataFrame) -> dict[str, Any]:
    outcome = pd.Series(np.where(table["correct"], "right", "wrong"), table.index, name="answer")
    return {"hue": outcome, "hue_order": list(OUTCOMES), "palette": OUTCOMES}


def lengths(traces: pd.DataFrame, title: str) -> Figure:
    figure, (tokens, steps) = _panels(title, 2)
    shared = {"data": traces, "multiple": "stack", **_outcomes(traces)}
    sns.histplot(x="n_tokens", ax=tokens, legend=False, **shared).set(xlabel="tokens", ylabel="traces")
    sns.histplot(x="n_steps", ax=steps, discrete=True, **shared).set(xlabel="steps", ylabel="traces")
    steps.locator_params(axis="x", integer=True)
    return figure


def depth_profile(steps: pd.DataFrame, title: str, first_layer: int = 1) -> Figure:
    figure, axes = _panels(title)
    profiles = np.maximum(np.array(steps["depth_profile"].tolist()), 1e-7)
    low, median, high = np.quantile(profiles, [0.05, 0.5, 0.95], axis=0)
    layers = first_layer + np.arange(len(median))
    axes.fill_between(layers, low, high, color=GREEN, alpha=0.2, label="5th to 95th percentile")
    axes.plot(layers, median, color=GREEN, marker="o", markersize=4, label="median step")
    axes.set(xlabel="layer $l$", ylabel="1 - CKA of layers $l$ and $l+1$", yscale="log")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return figure


def energy_against_length(steps: pd.DataFrame, title: str) -> Figure:
    figure, panels = _panels(title, 2, sharey=True)
    for axes, column, name in zip(
        panels, ["energy", "energy_debiased"], ["as published", "debiased"], strict=True
    ):
        axes.scatter(steps["n_tokens"], steps[column], s=10, alpha=0.35, color=GREEN, linewidths=0)
        axes.set(xlabel="tokens in the step", title=name, xscale="log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "25" else "")
    panels[0].set(ylabel="energy")
    return figure


def states_by_progress(steps: pd.DataFrame, title: str) -> Figure:
    figure, panels = _panels(title, 2)
    labels = {"step": "position in the trace", "tokens_so_far": "tokens so far"}
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        sns.boxplot(steps, x="state", y=column, ax=axes, color=GREEN, fill=False, fliersize=2).set(
            ylabel=label
        )
    panels[0].locator_params(axis="y", integer=True)
    return figure


def moves(probabilities: pd.DataFrame, velocities: pd.DataFrame, title: str) -> Figure:
    figure, (left, right) = _panels(title, 2, height=3.8)
    shared = {"annot": len(probabilities) <= 10, "fmt": ".2f", "annot_kws": {"size": 8}, "cbar": False}
    widest = max(velocities.abs().fillna(0).to_numpy().max(), 1e-9)
    sns.heatmap(probabilities.where(probabilities > 0), ax=left, cmap="Greens", vmin=0, vmax=1, **shared)
    sns.heatmap(velocities, ax=right, cmap="PRGn", vmin=-widest, vmax=widest, **shared)
    for axes, name in ((left, "probability"), (right, "mean change in energy")):
        axes.set(title=name, xlabel="to state", ylabel="from state", facecolor="#f2f2f2")
        axes.grid(False)
    return figure


def energy_by_state(steps: pd.DataFrame, title: str) -> Figure:
    """The paper's Figures 1-3."""
    figure, (left, right) = _panels(title, 2, height=3.6, sharey=True)
    sns.boxplot(steps, x="state", y="energy", ax=left, color=GREEN, fill=False, fliersize=2)
    sns.violinplot(
        steps, x="state", y="energy", ax=right, split=True, inner="quart", cut=0, density_norm="width",
        linewidth=0.7, **_outcomes(steps),
    )  # fmt: skip
    left.set(title="all traces")
    right.set(title="by answer")
    return figure


def _intervals(axes: Any, estimates: dict[str, Estimate], colours: list[str], null: float) -> None:
    value, low, high, _ = np.array(list(estimates.values())).T
    rows = np.arange(len(estimates))
    axes.hlines(rows, low, high, colors=colours)
    axes.scatter(value, rows, c=colours, zorder=3)
    axes.axvline(null, color=GREY, linestyle="--", linewidth=1)
    axes.set(yticks=rows, yticklabels=list(estimates), ylim=(len(rows) - 0.5, -0.5))


def detectors(ranking: Ranking, title: str) -> Figure:
    figure, panels = _panels(title, 2, height=1.2 + 0.27 * len(ranking.scores), sharey=True)
    names = list(ranking.scores)
    colours = [GREY if "shuffled" in n or "Flag" in n else GREEN if "SARE" in n else "#333333" for n in names]
    for axes, metric, chance in zip(panels, METRICS, (0.5, ranking.wrong.mean()), strict=True):
        _intervals(axes, {name: ranking.estimate(name, metric) for name in names}, colours, chance)
        axes.set(xlabel=metric)
    figure.supxlabel("Lines are 95% intervals, and the dashed one is chance.", fontsize=9)
    return figure


def differences(estimates: dict[str, Estimate], label: str, title: str) -> Figure:
    figure, axes = _panels(title, height=1.2 + 0.27 * len(estimates))
    _intervals(axes, estimates, [GREEN] * len(estimates), 0)
    axes.set(xlabel=label)
    return figure


def against_error_rate(error_rates: pd.Series, scores: pd.DataFrame, metric: str, title: str) -> Figure:
    """Scores beside what flagging every answer gets at the same error rate."""
    figure, axes = _panels(title, height=3.6)
    rates = np.linspace(0, 1, 101)
    axes.plot(
        rates, 2 * rates / (1 + rates) if metric == "F1" else rates, color=GREY, label="flag everything"
    )
    for (name, values), colour, marker in zip(scores.items(), (GREEN, "#333333"), "ox", strict=False):
        axes.scatter(error_rates[values.index], values, color=colour, marker=marker, label=name, zorder=3)
    axes.set(xlabel="share of wrong answers", ylabel=metric)
    axes.legend()
    return figure
