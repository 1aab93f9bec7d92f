"""The book's look, in a colour-blind palette. Right is always blue, wrong orange, and energy green."""

from typing import Any

import matplotlib
import seaborn as sns

from sare_utils.analysis.methods import Family

BLUE, ORANGE = "#0173b2", "#de8f05"
GREEN, PURPLE, GREY, INK = (
    family.value for family in (Family.ENERGY, Family.OURS, Family.CONTROL, Family.RIVAL)
)
OUTCOMES = {"right": BLUE, "wrong": ORANGE, "not graded": GREY}
SERIES = [GREEN, INK, PURPLE, "#56b4e9", "#ca9161", GREY]
MARKERS = "os^Dv*"


def use_book_style() -> None:
    """Set each of Matplotlib's settings to the book's, unless the user has changed it."""
    ours: dict[Any, Any] = sns.axes_style("whitegrid") | sns.plotting_context("notebook")
    ours |= {"grid.color": "#ececec", "pdf.fonttype": 42, "axes.prop_cycle": f"cycler(color={SERIES})"}
    ours |= dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize", "legend.title_fontsize"], 11)
    ours |= dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 10.5)
    ours |= {"xtick.major.size": 0, "ytick.major.size": 0, "axes.linewidth": 0.8, "legend.columnspacing": 1}
    for name, value in ours.items():
        if matplotlib.rcParams[name] == matplotlib.rcParamsDefault[name]:
            matplotlib.rcParams[name] = value
