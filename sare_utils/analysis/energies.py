"""Which number is a step's energy. `Analysis.energy` and `Analysis.layers` take effect here alone."""

import numpy as np
import pandas as pd

from sare_utils.analysis.options import Analysis
from sare_utils.errors import CannotCompute, SareError
from sare_utils.store.comparing import Measured, as_run

_WHOLE_DEPTH_ONLY = ("energy_debiased", "energy_without_answer", "energy_trimmed", "energy_unit")
_MEASURED_LATER = ("energy_trimmed", "energy_unit", "norm_ratio")
# A claim about energy is tested under each of these treatments. They are columns of `measured_steps`.
AS_DEFINED, RANKS = "energy", "energy_rank"
WITHOUT_OUTLIERS, BEYOND_LENGTH = "energy_without_outliers", "energy_beyond_length"
WITHOUT_EITHER = "energy_without_either"
TREATMENTS = {
    AS_DEFINED: "as defined",
    RANKS: "on ranks",
    WITHOUT_OUTLIERS: "without outliers",
    BEYOND_LENGTH: "with length taken out",
    WITHOUT_EITHER: "free of outliers and length",
}


def has_energy(steps: pd.DataFrame, column: str) -> bool:
    """Whether the steps were measured for that `column`. A run with no measured step lacks nothing."""
    if steps["energy"].isna().all():
        return True
    return column in steps and pd.api.types.is_numeric_dtype(steps[column]) and steps[column].notna().any()


def how_to_add(column: str) -> str:
    """What to tell a user whose run lacks that `column`."""
    if column in _MEASURED_LATER:
        return "Add it with `sare.add_energies(run)`."
    return (
        "The stored energies are energy, energy_debiased, energy_without_answer, energy_trimmed and "
        f"energy_unit. Add your own with `sare.add_energies(run, {{{column!r}: function}})`."
    )


def with_energy(steps: pd.DataFrame, analysis: Analysis) -> pd.DataFrame:
    """The `steps`, with the energy that the `analysis` chooses in their `energy` column.

    With `layers`, `depth_profile` is cut to match, and the energies that cannot be cut become NaN.
    """
    if not has_energy(steps, analysis.energy):
        raise SareError(f"These steps have no energy named {analysis.energy}. {how_to_add(analysis.energy)}")
    if analysis.is_papers_energy or steps["energy"].isna().all():
        return steps
    if analysis.layers is None:
        chosen = steps[analysis.energy].astype(float)
        return steps.assign(energy=chosen.where(np.isfinite(chosen)))
    # The whole profile is kept, so that cutting twice is the same as cutting once.
    whole = steps.get("whole_depth_profile", steps["depth_profile"])
    first, last = analysis.layer_span(len(whole.iloc[0]) + 1)
    profiles = whole.map(lambda profile: profile[first - 1 : last - 1])
    return steps.assign(
        whole_depth_profile=whole,
        depth_profile=profiles,
        energy=profiles.map(np.sum).astype(float),
        **{column: np.nan for column in _WHOLE_DEPTH_ONLY if column in steps},
    )


def measured_steps(run: Measured, analysis: Analysis | None = None) -> pd.DataFrame:
    """The `run`'s steps that have an energy, by the `analysis`, with what the statistics need beside it.

    That is their trace's `problem_id`, `correct` and `parsed`; `tokens_so_far`, which counts to the step's
    end; `position`, which is first, middle or last; and a column for each of the `TREATMENTS`.
    """
    run, analysis = as_run(run), analysis or Analysis()
    steps = with_energy(run.steps, analysis)
    by_trace = steps.groupby("id")
    ends = [steps["step"] == by_trace["step"].transform(end) for end in ("max", "min")]
    steps = steps.assign(
        tokens_so_far=by_trace["n_tokens"].cumsum(), position=np.select(ends, ["last", "first"], "middle")
    ).dropna(subset="energy")
    if len(steps) < 3 or steps["energy"].nunique() < 2:
        raise CannotCompute(f"it needs 3 measured steps that differ, and has {len(steps)}")
    steps = steps.join(run.traces.set_index("id")[["problem_id", "correct", "parsed"]], on="id", how="inner")
    if not steps.index.is_unique:
        steps = steps.reset_index(drop=True)
    tamed = without_outliers(steps, analysis).dropna()
    return steps.assign(
        energy_rank=steps["energy"].rank(pct=True),
        energy_without_outliers=tamed,
        energy_beyond_length=_at_equal_length(steps["energy"], steps["n_tokens"]),
        energy_without_either=_at_equal_length(tamed, steps["n_tokens"][tamed.index]),
    )


def without_outliers(steps: pd.DataFrame, analysis: Analysis | None = None) -> pd.Series:
    """The `steps`' energy without their outsized tokens, if that was measured for the `analysis`'s energy.

    Otherwise it is their energy, and NaN for the `spiked` ones.
    """
    if (analysis or Analysis()).is_papers_energy and has_energy(steps, "energy_trimmed"):
        return steps["energy_trimmed"].astype(float)
    return steps["energy"].mask(spiked(steps["energy"]))


def spiked(energy: pd.Series) -> pd.Series:
    """Which values of `energy` lie over three interquartile ranges above the upper quartile."""
    lower, upper = energy.quantile([0.25, 0.75])
    return energy > upper + 3 * (upper - lower)


def beyond_length[Values: (pd.Series, pd.DataFrame, np.ndarray)](
    values: Values, n_tokens: pd.Series
) -> Values:
    """What is left of `values`, or of each of its columns, after the best parabola in log `n_tokens`."""
    powers = np.vander(np.log(n_tokens.to_numpy(float).clip(1)), 3)
    return values - powers @ np.linalg.lstsq(powers, np.asarray(values, float))[0]


def _at_equal_length(energy: pd.Series, n_tokens: pd.Series) -> pd.Series:
    """`beyond_length`, with the steps of each tenth by length then given the same distribution.

    Long steps vary more, and would otherwise make the larger jumps and hold the extremes.
    """
    left = beyond_length(energy, n_tokens)
    tenths = left.groupby(np.ceil(10 * n_tokens.rank(pct=True)))
    shares = (tenths.rank() - 0.5) / tenths.transform("size")
    return pd.Series(np.interp(shares * len(left) - 0.5, range(len(left)), np.sort(left)), left.index)


def graded(steps: pd.DataFrame) -> pd.DataFrame:
    """Those `steps`, from `measured_steps`, whose trace gave an answer known to be right or wrong."""
    return steps[steps["parsed"] & steps["correct"].notna()].astype({"correct": bool})
