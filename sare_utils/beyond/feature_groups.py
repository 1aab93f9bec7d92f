"""All that a stored run knows of each trace, in groups of features that a detector can weigh."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sare_utils.analysis.detection import Cases
from sare_utils.columns import CONFIDENCE_COLUMNS

# The groups, by their keys in a detector's file.
SARE = "SARE's features"
GEOMETRY = (SARE, "energy beside length", "depth profile")
PLAIN = ("length", "confidence")
MEAN_STATES = ("mean state, middle", "mean state, late")
LAST_STATES = ("last step's state, middle", "last step's state, late")
GROUPS = (*PLAIN, *GEOMETRY, *MEAN_STATES, *LAST_STATES)
CONFIDENCES = [name for name in CONFIDENCE_COLUMNS if name != "neg_perplexity"]  # it repeats another


def signals(cases: Cases, pooled: pd.DataFrame) -> dict[str, np.ndarray]:
    """A (traces, features) matrix for each group. SARE's own features need states, so they come apart."""
    traces, steps = cases.traces, cases.steps

    def by_position(values: np.ndarray) -> np.ndarray:
        """Of (steps, features) values: the first step's, the mean, and the last step's."""
        return np.array([np.hstack([own[0], own.mean(0), own[-1]]) for own in cases.by_trace(values)])

    sizes, confidence = np.log(steps[["n_tokens"]].to_numpy(float)), steps[CONFIDENCES].to_numpy(float)
    energies = steps[["energy", "energy_debiased"]].to_numpy(float)
    last = steps.groupby("id", sort=False)["step"].last()
    return {
        "length": np.log1p(traces[["n_tokens", "n_steps", "question_tokens"]].to_numpy(float)),
        "confidence": np.column_stack(
            [
                traces[CONFIDENCES].to_numpy(float),
                by_position(confidence),
                [own.min(0) for own in cases.by_trace(confidence)],
            ]
        ),
        # With the steps' lengths beside them, a linear model can take length out of the energies.
        "energy beside length": by_position(np.column_stack([energies, sizes])),
        "depth profile": by_position(np.log(np.array(steps["depth_profile"].tolist()).clip(1e-7))),
        **dict(zip(MEAN_STATES, pooled_states(pooled, traces["id"], 0), strict=True)),
        **dict(zip(LAST_STATES, pooled_states(pooled, traces["id"], last.to_numpy()), strict=True)),
    }


def pooled_states(pooled: pd.DataFrame, ids: pd.Series, steps: ArrayLike) -> list[np.ndarray]:
    """The middle and the late (rows, d) mean states of these steps. Step 0 is the whole response."""
    states = pooled.set_index(["id", "step", "layer"])["state"]
    places = (
        pd.DataFrame({"id": ids, "step": steps, "layer": at}) for at in pooled["layer"].agg(["min", "max"])
    )
    return [np.stack(states.loc[pd.MultiIndex.from_frame(wanted)].to_numpy()) for wanted in places]
