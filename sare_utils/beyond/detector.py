"""A fitted detector of wrong answers."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from sare_utils.analysis.states import fit_states, spectra_of
from sare_utils.beyond import choosing, detector_file, first_error, novelty, voting
from sare_utils.beyond.checked import Checked, CheckedTraces, checked_traces, traces_to_check
from sare_utils.beyond.evidence import question_keys
from sare_utils.beyond.feature_groups import features_of
from sare_utils.beyond.stacking import Stack, Training, fit_runs
from sare_utils.beyond.training_prompts import Prompts, in_training_prompts, training_prompts
from sare_utils.errors import SareError
from sare_utils.inputs.problems import digest
from sare_utils.store.comparing import UNKNOWN, Measured, as_run, as_runs
from sare_utils.store.run import Run
lazy from sare_utils.model.language_model import LanguageModel

log = logging.getLogger(__name__)
_WORTH_A_BAR = 16  # traces


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """Gives a trace its chance of being wrong. `fit_detector` and `load_detector` make one.

    `check` takes text. The other methods take a `run`, stored or from `measure`, of the
    model and step mode that the detector was fitted for. No label is read.
    """

    model: str
    revision: str
    steps: str  # the step mode
    trained_on: dict[str, int]  # graded traces of each run
    centroids: np.ndarray  # (K, 64): the reasoning states' mean spectra, state 1 first
    stack: Stack
    step_stack: Stack | None = None  # if it learned from labelled steps
    # A file of format 1 has none of the rest.
    weights: str | None = None  # the model's checksum
    prompts: Prompts = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # those that made the training prompts
    limits: novelty.Limits | None = None
    folds: dict[str, int] = field(default_factory=dict)  # by digest, the fold that held a question out
    step_folds: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Detector({self._stamp}, fitted on {sum(self.trained_on.values())} traces)"

    @cached_property
    def _stamp(self) -> str:
        return digest(self._as_data())[:8]

    def check(
        self,
        lm: LanguageModel,
        question: str | Iterable[str],
        response: str | Iterable[str],
        *,
        kind: str | None = None,
    ) -> Checked | CheckedTraces:
        """Judge a `response` to a bare `question`, with a loaded model. Nothing is written.

        A list of responses gives a list. It takes a question for each, or one for all. `kind` is that of
        the answers, where the detector was fitted on several.
        """
        from sare_utils.model.measurement import measure

        if not isinstance(lm, LanguageModel):
            raise SareError(f"check needs a loaded model first: lm = sare.load_model({self.model!r}).")
        self.require_made_for(lm.name, lm.revision, self.steps)
        traces = self.with_prompts(traces_to_check(question, response, kind))
        measured = measure(
            lm,
            traces,
            self.steps,
            tokens=True,
            chat_template_args=self.settings.get("chat_template_args"),
            progress=len(traces) >= _WORTH_A_BAR,
        )
        checked = checked_traces(measured, self.assess(measured))
        return checked[0] if isinstance(response, str) else checked

    def with_prompts(self, traces: pd.DataFrame) -> pd.DataFrame:
        """A table of `traces` that is ready to `measure`: each bare question is in the training prompt."""
        return in_training_prompts(traces, self.prompts)

    def assess(self, run: Measured) -> pd.DataFrame:
        """A row for each trace: its `answer`, `p_wrong`, `why_unscored`, `suspect_step` and `step_risks`.

        `p_wrong` also weighs the other answers to the trace's question, and `p_wrong_alone` does not.
        `in_training` says that the question was, so the trace is scored by regressions that held it out.
        """
        self.require_made_for(*as_run(run).measured_by)
        needs_final_answer = bool(self.limits and self.limits.needs_final_answer)
        traces = choosing.with_answers(run.traces, self.prompts, needs_final_answer).set_index("id")
        keys = pd.Series(question_keys(run.traces).to_numpy(), traces.index)
        folds = keys.map(_folds_of(keys, self.folds))
        features = features_of(run, dict.fromkeys([*self.stack.groups, novelty.HIDDEN_STATE]))
        alone, why = pd.Series(np.nan, traces.index), traces["unmeasured"].replace("", "undefined energy")
        if len(ids := features.ids):
            detector_file.require_widths(self.stack, self.limits, features.groups)
            alone.loc[ids] = self.stack.p_wrong(features.groups, folds.loc[ids].to_numpy())
            states = features.groups[novelty.HIDDEN_STATE]
            why.loc[ids] = self.limits.reasons(traces.loc[ids], states, self.prompts) if self.limits else ""
        alone = alone.where(why == "")
        found = traces.filter(choosing.COLUMNS).assign(
            p_wrong=voting.with_agreement(traces, alone),
            p_wrong_alone=alone,
            why_unscored=why,
            in_training=folds >= 0,
        )
        return found.join(self._of_steps(run, keys)[why == ""]).reset_index()

    def _of_steps(self, run: Measured, keys: pd.Series) -> pd.DataFrame:
        found = pd.DataFrame({"suspect_step": pd.NA, "step_risks": None}, keys.index)
        if self.step_stack and not run.steps.empty:
            steps = first_error.step_risks(self.step_stack, run, _folds_of(keys, self.step_folds))
            found["suspect_step"] = first_error.suspect_steps(steps, steps["risk"].to_numpy())
            found["step_risks"] = steps.sort_values("step").groupby("id")["risk"].agg(list)
        return found.astype({"suspect_step": "Int64"})

    def p_wrong(self, run: Measured) -> pd.Series:
        """Each trace's chance of being wrong, by id. NaN for one that it declines: `assess` says why."""
        return self.assess(run).set_index("id")["p_wrong"]

    def suspect_steps(self, run: Measured) -> pd.Series:
        """By id, the step (from 1) likeliest to be the first wrong one, if the trace has a wrong one."""
        if self.step_stack is None:
            raise SareError(
                "This detector learned no steps. Fit one on traces with steps and first_error_step."
            )
        return self.assess(run).set_index("id")["suspect_step"].dropna().astype(int)

    def step_risks(self, run: Measured) -> pd.DataFrame:
        """The `id`, `step` and `risk` of each scored trace's steps. Empty if it learned no steps."""
        risks = self.assess(run).set_index("id")["step_risks"].dropna().explode().astype(float)
        return risks.rename("risk").reset_index().assign(step=risks.groupby("id").cumcount().to_numpy() + 1)

    def best_answers(self, run: Measured) -> pd.DataFrame:
        """A row for each question: the answer least likely to be wrong, beside the majority's."""
        return choosing.best_answers(self.assess(run))

    def with_states(self, run: Measured) -> pd.DataFrame:
        """The run's measured steps, each with its `state` among those of the training traces."""
        self.require_made_for(*as_run(run).measured_by)
        steps = run.steps.dropna(subset="energy")
        if steps.empty:
            return steps.assign(state=0)
        return steps.assign(state=cdist(spectra_of(steps), self.centroids).argmin(axis=1) + 1)

    def require_made_for(self, model: str, revision: str | None, steps: str) -> None:
        """A revision of None is one that is not known yet. Under another name, the same weights will do."""
        if not _matches(self.model, model) or not _matches(self.revision, revision):
            from sare_utils.model.weights import weights_checksum

            found = self.weights and weights_checksum(model, revision)
            if not found or found != self.weights:
                own, given = self.model, model
                if own == given:
                    own, given = f"{own} at revision {self.revision[:16]}", f"revision {str(revision)[:16]}"
                cause = "Their weights differ" if found else "Their weights cannot be compared"
                raise SareError(
                    f"This detector was made for the model {own}, not {given}. {cause}. "
                    "Score with that model, or make another detector with `sare fit`."
                )
        if steps != self.steps:
            raise SareError(
                f"This detector was made for the step mode {self.steps}, not {steps}. "
                "Score with that step mode, or make another detector with `sare fit`."
            )

    def save(self, file: str | Path) -> None:
        """Write the detector to a `file`, as JSON. It replaces an earlier detector, and no other file."""
        detector_file.write(file, self._as_data())

    def _as_data(self) -> dict[str, Any]:
        return detector_file.as_data({each.name: getattr(self, each.name) for each in fields(self)})


def _matches(own: str, given: str | None) -> bool:
    return given in (own, None, UNKNOWN) or own == UNKNOWN


def _by_digest(folds: Mapping[str, int]) -> dict[str, int]:
    """A question's key is its text, which a detector's file must not hold."""
    return {_key_digest(key): int(fold) for key, fold in folds.items()}


def _folds_of(keys: Iterable[str], by_digest: Mapping[str, int]) -> dict[str, int]:
    """Each question's fold, or -1 for one that was not in training."""
    return {key: by_digest.get(_key_digest(key), -1) for key in keys}


def _key_digest(key: str) -> str:
    return digest(key)[:12]


def load_detector(file: str | Path | LanguageModel) -> Detector:
    """The detector in a `file` from `sare fit` or `Detector.save`, or the ready-made one of a model."""
    detector = Detector(
        **detector_file.read(getattr(file, "name", "") if hasattr(file, "revision") else file)
    )
    if detector.limits is None:
        log.warning("%s is of format 1, so it declines no trace and knows no prompt. Fit it again.", file)
    return detector


def fit_detector(
    runs: Measured | Sequence[Measured], k: int = 7, *, labelled: Measured | Sequence[Measured] = ()
) -> Detector:
    """Fit a detector on the graded traces of one or more `runs` of one model.

    It learns to find the first wrong step from any labelled steps of theirs, and from the `labelled` runs,
    which teach it nothing else. `k` is the number of reasoning states that `with_states` gives. The chances
    do not use them.
    """
    from sare_utils.model.weights import weights_checksum

    runs, labelled = as_runs(runs), as_runs(labelled)
    model, revision, step_mode = _made_by([*runs, *labelled])
    try:
        training = fit_runs(runs)
    except SareError as reason:
        raise type(reason)(f"Cannot fit a detector: {str(reason).rstrip('.')}.") from reason
    of_steps = first_error.fit_steps([*runs, *labelled])
    if labelled and of_steps is None:
        raise SareError("The labelled runs need `steps` and `first_error_step`, in 20 flawed traces or more.")
    traces = training.traces
    used = {at: runs[at] for at in traces["run"].unique()}
    trained_on = Counter(runs[at].path.name for at in traces["run"])
    prompts = training_prompts(traces, {run.manifest.get("chat_digest") for run in used.values()})
    if (weights := weights_checksum(model, revision)) is None and model != UNKNOWN:
        log.warning("The weights of %s have moved or changed, so the detector knows it by name alone.", model)
    log.info("On held-out questions, its AUROC is %.2f.", roc_auc_score(traces["wrong"], traces["p_wrong"]))
    fitted = Detector(
        model=model,
        revision=revision,
        steps=step_mode,
        trained_on=dict(trained_on),
        centroids=_centroids(runs, training, k),
        stack=training.stack,
        step_stack=of_steps.stack if of_steps else None,
        weights=weights,
        prompts=prompts,
        settings=_shared_settings(used.values()),
        limits=_limits(runs, training, prompts),
        folds=_by_digest(dict(zip(question_keys(traces), traces["fold"], strict=True))),
        step_folds=_by_digest(of_steps.folds if of_steps else {}),
    )
    # Its file rounds the numbers, and a saved detector must give the very same chances.
    return Detector(**detector_file.from_data(fitted._as_data()))


def _made_by(runs: Sequence[Run]) -> tuple[str, str, str]:
    made = {run.measured_by for run in runs}
    if len(made) != 1:
        found = "; ".join(
            f"{model} at {revision[:16]}, steps {steps}" for model, revision, steps in sorted(made)
        )
        raise SareError(f"A detector is for one model and one step mode. These runs have: {found or 'none'}.")
    for run in runs:
        if not run.has_pooled:
            raise SareError(_about_shared_copy(run))
    return made.pop()


def _about_shared_copy(run: Run) -> str:
    advice = f"{run.path} is a shared copy, which lacks the hidden states that a detector learns from."
    if run.model in detector_file.ready_made():
        advice += f" This model has a ready-made detector: pass --detector {run.model}."
    return (
        f"{advice} To fit your own, copy the folder into output/runs/{run.path.parent.name}/, and run "
        f"`sare run --model {run.model} --dataset {run.dataset} --no-book` with the run's settings. That "
        "reads its traces again, and generates nothing. Then fit on that folder."
    )


def _training_ids(training: Training) -> Iterable[tuple[int, pd.Series]]:
    return training.traces.groupby("run")["id"]


def _centroids(runs: Sequence[Run], training: Training, k: int) -> np.ndarray:
    parts = [runs[at].steps[runs[at].steps["id"].isin(ids)] for at, ids in _training_ids(training)]
    steps = pd.concat(parts).dropna(subset="energy")
    states = fit_states(spectra_of(steps), steps["step"].to_numpy(int), k)
    return states.clusterer.cluster_centers_[states.order].astype(float)


def _limits(runs: Sequence[Run], training: Training, prompts: Prompts) -> novelty.Limits:
    name = novelty.HIDDEN_STATE
    states = [features_of(runs[at], [name]).of(ids).groups[name] for at, ids in _training_ids(training)]
    return novelty.fit_limits(choosing.with_answers(training.traces, prompts), np.vstack(states), prompts)


def _shared_settings(runs: Iterable[Run]) -> dict[str, Any]:
    """The settings that decide a prompt, where the `runs` agree on them."""
    first, *others = (run.manifest["generation"] for run in runs)
    names = [name for name in ("prompt", "chat_template_args") if first.get(name) is not None]
    return {name: first[name] for name in names if all(each.get(name) == first[name] for each in others)}
