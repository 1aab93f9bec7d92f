"""Figures of the states. Each takes steps that have a `state`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from sare_utils.analysis.states import energy_velocities, spectra_of, transition_matrix
from sare_utils.book.plots.style import GREEN, INK, OUTCOMES, grid, new_figure, outcomes, state_colours


def spectra(steps: pd.DataFrame) -> Figure:
    """Each state's mean spectrum, and the steps by their two largest eigenvalues, coloured by state."""
    figure = new_figure(3.1)
    left, right = figure.subplots(1, 2)
    by_state = steps.groupby("state")
    for (state, own), colour in zip(by_state, state_colours(by_state), strict=True):
        values = spectra_of(own)
        left.plot(
            np.arange(1, values.shape[1] + 1),
            np.ma.masked_less(values.mean(0), 1),
            color=colour,
            label=str(state),
        )
        right.scatter(values[:, 0], values[:, 1], s=6, color=colour, lw=0, rasterized=True)
    left.set(yscale="log", xlabel="rank of the eigenvalue", ylabel="mean eigenvalue")
    right.set(xlabel="largest eigenvalue", ylabel="second largest")
    right.ticklabel_format(scilimits=(-3, 3))
    figure.legend(title="state", loc="outside right center", frameon=False)
    return figure


def states_by_progress(steps: Mapping[str, pd.DataFrame], column: str, label: str) -> Figure:
    """Box plots of how far a trace has come, for the steps of each state."""
    figure, panels = grid(steps, "state", label, height=1.8)
    for axes, table in zip(panels, steps.values(), strict=True):
        by_state = dict(list(table.groupby("state")[column]))
        lines = {f"{part}props": {"color": GREEN} for part in ("box", "whisker", "cap", "median")}
        axes.boxplot(list(by_state.values()), positions=list(by_state), showfliers=False, **lines)
        axes.locator_params(axis="y", integer=True)
    return figure


def moves(steps: pd.DataFrame) -> Figure:
    """Heat maps of the chance of each move between states, and of its mean change in energy."""
    probabilities, velocities = transition_matrix(steps), energy_velocities(steps)
    figure = new_figure(3.4)
    left, right = figure.subplots(1, 2)
    shared = {"annot": len(probabilities) <= 10, "fmt": "z.2f", "annot_kws": {"size": 8}, "cbar": False}
    widest = max(velocities.abs().fillna(0).to_numpy().max(), 1e-9)
    sns.heatmap(probabilities.where(probabilities > 0), ax=left, cmap="Greens", vmin=0, vmax=1, **shared)
    sns.heatmap(velocities, ax=right, cmap="PRGn", vmin=-widest, vmax=widest, **shared)
    for axes, name in ((left, "probability"), (right, "velocity")):
        axes.set(title=name, xlabel="to state", ylabel="from state", facecolor="#f2f2f2")
        axes.grid(False)
    return figure


def state_graph(steps: pd.DataFrame) -> Figure:
    """The states in a row, joined by arrows as thick as each move is likely."""
    figure = new_figure(2.2)
    axes, probabilities = figure.subplots(), transition_matrix(steps).fillna(0)
    states = probabilities.index
    for (start, end), chance in probabilities.stack().items():
        if chance >= 0.02 and start != end:
            bend: dict[str, Any] = {
                "connectionstyle": "arc3,rad=-0.4",
                "shrinkA": 14,
                "shrinkB": 14,
                "mutation_scale": 13,
            }
            arrow = FancyArrowPatch((start, 0), (end, 0), arrowstyle="-|>", lw=0.3 + 4 * chance, **bend)
            axes.add_patch(arrow).set(color=INK, alpha=0.7)
    axes.scatter(states, np.zeros(len(states)), s=600, color="white", edgecolors=state_colours(states), lw=3)
    for state in states:
        axes.text(state, 0, str(state), ha="center", va="center")
        axes.text(state, -0.3, f"stay {probabilities.loc[state, state]:.0%}", ha="center", va="top")
    axes.set(xlim=(states.min() - 0.5, states.max() + 0.5), ylim=(-0.6, 0.9))
    axes.axis("off")
    return figure


def energy_by_state(steps: pd.DataFrame, title: str) -> Figure:
    """Box plots of each state's energy, and violin plots of it for right and wrong answers."""
    figure = new_figure(2.9)
    figure.suptitle(title, fontsize=10)
    left, right = figure.subplots(1, 2, sharey=True, sharex=True)
    shared = {"x": "state", "y": "energy", "order": sorted(set(steps["state"]))}
    sns.boxplot(steps, ax=left, color=GREEN, fill=False, fliersize=1.5, **shared)
    known = steps[steps["parsed"] & steps["correct"].notna()]
    if len(known):
        sns.violinplot(
            known, ax=right, split=True, inner="quart", cut=0, density_norm="width", linewidth=0.6,
            hue=outcomes(known), hue_order=["right", "wrong"], palette=OUTCOMES, **shared,
        )  # fmt: skip
        right.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, borderaxespad=0)
    else:
        right.text(0.5, 0.5, "no graded answers", transform=right.transAxes, ha="center")
    # A few steps have several times the usual energy, and would flatten the rest.
    low, high = steps["energy"].quantile([0.25, 0.75])
    if high > low:
        left.set_ylim(
            top=min(left.get_ylim()[1], high + 4 * (high - low)), bottom=0.9 * steps["energy"].min()
        )
    return figure
