"""A fitted detector of wrong answers, and its file."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from sare_utils.analysis.detection import Cases
from sare_utils.analysis.ranking import FEW, require_both_classes
from sare_utils.analysis.states import fit_states, spectra_of
from sare_utils.beyond import first_error
from sare_utils.beyond.feature_groups import features_of
from sare_utils.beyond.stacking import DESIGN, Linear, Stack, fit_runs
from sare_utils.errors import SareError
from sare_utils.inputs.problems import digest
from sare_utils.store.comparing import UNKNOWN, Measured, as_run, as_runs
from sare_utils.store.folder import write_json

FORMAT = 1


@dataclass(frozen=True, eq=False)
class Detector:
    """Gives a trace its chance of being wrong. `fit_detector` and `load_detector` make one.

    Its methods take a `run`, stored or from `measure`, of the model and step mode that it was fitted for.
    """

    model: str
    revision: str
    steps: str  # the step mode
    trained_on: dict[str, int]  # graded traces of each run
    centroids: np.ndarray  # (K, 64): the reasoning states' mean spectra, state 1 first
    stack: Stack
    step_stack: Stack | None = None  # if the runs had labelled steps

    def __repr__(self) -> str:
        return f"Detector({digest(self._as_data())[:8]}, fitted on {sum(self.trained_on.values())} traces)"

    def p_wrong(self, run: Measured) -> pd.Series:
        """Each trace's chance of being wrong, by id. NaN for one with no measured step. No label is read."""
        self.require_made_for(*as_run(run).measured_by)
        ids, groups = features_of(run, self.stack.groups)
        chances = self.stack.p_wrong(groups) if len(ids) else np.empty(0)
        return pd.Series(chances, ids, name="p_wrong").reindex(run.traces["id"])

    def suspect_steps(self, run: Measured) -> pd.Series:
        """By id, the step (from 1) likeliest to be the first wrong one, if the trace has a wrong one."""
        self.require_made_for(*as_run(run).measured_by)
        if self.step_stack is None:
            raise SareError(
                "This detector learned no steps. Fit one on traces with steps and first_error_step."
            )
        if run.steps.empty:
            return pd.Series(dtype=int)
        risk = first_error.step_risks(self.step_stack, run)["risk"]
        return first_error.suspect_steps(run.steps, risk)

    def with_states(self, run: Measured) -> pd.DataFrame:
        """The run's measured steps, each with its `state` among those of the training traces."""
        self.require_made_for(*as_run(run).measured_by)
        steps = run.steps.dropna(subset="energy")
        if steps.empty:
            return steps.assign(state=0)
        return steps.assign(state=cdist(spectra_of(steps), self.centroids).argmin(axis=1) + 1)

    def require_made_for(self, model: str, revision: str | None, steps: str) -> None:
        """A revision of None is one that is not known yet."""
        made = {"model": self.model, "revision": self.revision, "step mode": self.steps}
        for (what, own), given in zip(made.items(), (model, revision, steps), strict=True):
            if given not in (own, None, UNKNOWN) and own != UNKNOWN:
                raise SareError(
                    f"This detector was made for the {what} {own}, not {given}. "
                    f"Score with that {what}, or make another detector with `sare fit`."
                )

    def save(self, file: str | Path) -> None:
        """Write the detector to a `file`, as JSON. It replaces an earlier detector, and no other file."""
        path = Path(file).expanduser()
        if path.is_dir() or (path.exists() and path.stat().st_size and not _is_detector(path)):
            raise SareError(f"{file} exists, and is not a detector. Choose another name.")
        write_json(path, self._as_data())

    def _as_data(self) -> dict[str, Any]:
        return {
            "detector_format": FORMAT,
            **{name: getattr(self, name) for name in ("model", "revision", "steps", "trained_on")},
            "centroids": self.centroids.tolist(),
            **_stack_as_data(self.stack),
            **({"first_error": _stack_as_data(self.step_stack)} if self.step_stack else {}),
        }


def _stack_as_data(stack: Stack) -> dict[str, Any]:
    experts = {
        name: {
            field: np.asarray(value).tolist()
            for field, value in expert._asdict().items()
            if "fold" not in field
        }
        for name, expert in stack.experts.items()
    }
    weights = dict(zip(experts, stack.weights.tolist(), strict=True))
    return {"calibration": {"weights": weights, "intercept": stack.intercept}, "experts": experts}


def _is_detector(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"detector_format"' in file.read(100)


def fit_detector(runs: Measured | Sequence[Measured], k: int = 7) -> Detector:
    """Fit a detector on the graded traces of one or more `runs` of one model.

    `k` is the number of reasoning states that `with_states` gives. The chances do not use them.
    """
    runs = as_runs(runs)
    made = {run.measured_by for run in runs}
    if len(made) != 1:
        found = "; ".join(
            f"{model} at {revision[:8]}, steps {steps}" for model, revision, steps in sorted(made)
        )
        raise SareError(f"A detector is for one model and one step mode. These runs have: {found or 'none'}.")
    graded = [(run, cases) for run in runs if len((cases := Cases(run.traces, run.steps)).traces)]
    wrong = np.concatenate([np.empty(0, bool), *(cases.wrong for _, cases in graded)])
    try:
        require_both_classes(wrong, FEW)
    except SareError as reason:
        raise type(reason)(f"Cannot fit a detector: {reason}.") from reason
    steps = pd.concat([cases.steps for _, cases in graded])
    states = fit_states(spectra_of(steps), steps["step"].to_numpy(int), k)
    of_steps = first_error.fit_steps(runs)
    trained_on: Counter[str] = Counter()
    for run, cases in graded:
        trained_on[run.path.name] += len(cases.wrong)
    model, revision, step_mode = made.pop()
    return Detector(
        model=model,
        revision=revision,
        steps=step_mode,
        trained_on=dict(trained_on),
        centroids=states.clusterer.cluster_centers_[states.order].astype(float),
        stack=fit_runs(runs).stack,
        step_stack=of_steps.stack if of_steps else None,
    )


def load_detector(file: str | Path) -> Detector:
    """The detector in a `file` that `sare fit` or `Detector.save` wrote."""
    try:
        data = json.loads(Path(file).expanduser().read_text(encoding="utf-8"))
        version = data["detector_format"]
        if version == FORMAT:
            return _from_data(data)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SareError(f"{file} is not a detector from `sare fit`, or is damaged ({error!r}).") from error
    raise SareError(f"{file} has format {version}, and this version reads {FORMAT}. Upgrade sare-utils.")


def _from_data(data: dict[str, Any]) -> Detector:
    made = data["model"], data["revision"], data["steps"], dict(data["trained_on"])
    of_steps = _stack_from_data(data["first_error"], first_error.DESIGN) if "first_error" in data else None
    return Detector(*made, _numbers(data["centroids"]), _stack_from_data(data, DESIGN), of_steps)


def _stack_from_data(data: dict[str, Any], design: Sequence[str]) -> Stack:
    def linear(fields: dict[str, Any]) -> Linear:
        mean, scale, weights = _numbers([fields["mean"], fields["scale"], fields["weights"]])
        return Linear(mean, scale, weights, float(_numbers(fields["intercept"])))

    experts = {name: linear(fields) for name, fields in data["experts"].items()}
    if set(experts) != set(design):
        raise ValueError(f"its experts are {', '.join(experts)}")
    weights = _numbers([data["calibration"]["weights"][name] for name in experts])
    return Stack(experts, weights, float(_numbers(data["calibration"]["intercept"])))


def _numbers(value: Any) -> np.ndarray:
    return np.asarray_chkfinite(value, float)
