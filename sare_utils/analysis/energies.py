"""Which number is a step's energy. `Analysis.energy` and `Analysis.layers` take effect here alone."""

import numpy as np
import pandas as pd

from sare_utils.analysis.options import Analysis
from sare_utils.errors import CannotCompute, SareError
from sare_utils.store.comparing import Measured, as_run

_WHOLE_DEPTH_ONLY = ("energy_debiased", "energy_without_answer", "energy_trimmed", "energy_unit")
_MEASURED_LATER = ("energy_trimmed", "energy_unit", "norm_ratio")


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
    end; `energy_beyond_length`; and `energy_rank`, from 0 to 1.
    """
    run = as_run(run)
    steps = with_energy(run.steps, analysis or Analysis())
    steps = steps.assign(tokens_so_far=steps.groupby("id")["n_tokens"].cumsum()).dropna(subset="energy")
    if len(steps) < 3 or steps["energy"].nunique() < 2:
        raise CannotCompute(f"it needs 3 measured steps that differ, and has {len(steps)}")
    steps = steps.join(run.traces.set_index("id")[["problem_id", "correct", "parsed"]], on="id", how="inner")
    return steps.assign(
        energy_beyond_length=beyond_length(steps["energy"], steps["n_tokens"]),
        energy_rank=steps["energy"].rank(pct=True),
    )


def beyond_length(energy: pd.Series, n_tokens: pd.Series) -> pd.Series:
    """What is left of `energy` after the best parabola in the logarithm of `n_tokens`."""
    powers = np.vander(np.log(n_tokens.to_numpy(float)), 3)
    return energy - powers @ np.linalg.lstsq(powers, energy.to_numpy(float))[0]


def graded(steps: pd.DataFrame) -> pd.DataFrame:
    """Those `steps`, from `measured_steps`, whose trace gave an answer known to be right or wrong."""
    return steps[steps["parsed"] & steps["correct"].notna()].astype({"correct": bool})
