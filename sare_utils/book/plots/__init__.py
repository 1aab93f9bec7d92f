"""The book's figures. The first line of each function's docstring is its figure's alt text."""

from sare_utils.book.plots.detection import (
    against_error_rate,
    coefficients,
    intervals,
    precision_recall,
    reliability,
    split_spread,
)
from sare_utils.book.plots.energy import (
    depth_profiles,
    economies,
    energy_against_length,
    lengths,
    one_step,
    ranges,
    rounding,
    short_step_bias,
)
from sare_utils.book.plots.states import energy_by_state, moves, spectra, state_graph, states_by_progress

__all__ = [
    "against_error_rate", "coefficients", "depth_profiles", "economies", "energy_against_length",
    "energy_by_state", "intervals", "lengths", "moves", "one_step", "precision_recall", "ranges",
    "reliability", "rounding", "short_step_bias", "spectra", "split_spread", "state_graph",
    "states_by_progress",
]  # fmt: skip
