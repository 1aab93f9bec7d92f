"""Which step went wrong first? A detector that learns from labelled steps, and how it is judged."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sare_utils.analysis.detection import stratified_splits
from sare_utils.analysis.energies import beyond_length, with_energy
from sare_utils.analysis.methods import Method
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import FEW, Ranking
from sare_utils.beyond.evidence import question_keys
from sare_utils.beyond.feature_groups import CONFIDENCES
from sare_utils.beyond.stacking import Regressions, Stack, shared_groups
from sare_utils.beyond.step_groups import (
    CONFIDENCE,
    GEOMETRY,
    LAST_TOKEN_STATES,
    MEAN_STATES,
    NUMBER_CHECKS,
    PLACE,
    RELATIVE_STATES,
    TOKEN_CONFIDENCE,
    step_features,
)
from sare_utils.errors import CannotCompute
from sare_utils.locations import RECORDED_STEPS
from sare_utils.store.comparing import Measured
from sare_utils.store.run import Run, labelled_title, recorded_tables

# Version 0.3's groups, which need neither tokens nor last tokens' hidden states.
FIRST_DESIGN = (PLACE, CONFIDENCE, *MEAN_STATES)
# With those of `CANDIDATES` that raised its AUROC for SmolLM2-1.7B, on 407 of MR-GSM8K's solutions.
DESIGN = (*FIRST_DESIGN, TOKEN_CONFIDENCE, NUMBER_CHECKS, *LAST_TOKEN_STATES)
STACKS: dict[str, tuple[str, ...]] = {
    Method.PLACE: (PLACE,),
    Method.NUMBER_CHECKS: (NUMBER_CHECKS,),
    Method.STEP_GEOMETRY: (GEOMETRY,),
    Method.HIDDEN_STATES: MEAN_STATES,
    Method.FIRST_DESIGN: FIRST_DESIGN,
    Method.OURS: DESIGN,
    Method.OURS_AND_GEOMETRY: (*DESIGN, GEOMETRY),
}
# All else that was tried on MR-GSM8K.
CANDIDATES = {
    "+ confidence at numbers": (*FIRST_DESIGN, TOKEN_CONFIDENCE),
    "+ number checks": (*FIRST_DESIGN, NUMBER_CHECKS),
    "+ the last token's hidden state": (*FIRST_DESIGN, *LAST_TOKEN_STATES),
    "+ the hidden state less the solution's": (*FIRST_DESIGN, *RELATIVE_STATES),
    "+ all four": (*DESIGN, *RELATIVE_STATES),
}
# Scores that need no labels: each one's column, and the sign that makes higher mean wrong.
UNTRAINED: dict[str, tuple[str, int]] = {
    Method.LOW_ENERGY: ("energy", -1),
    Method.STEP_LENGTH: ("n_tokens", 1),
    Method.POSITION: ("step", 1),
    Method.ENTROPY: ("neg_entropy", -1),
    Method.LEAST_LOG_PROBABILITY: ("min_logprob", -1),
}


def labelled_steps(run: Measured) -> pd.DataFrame:
    """The steps of a `run`'s traces that name their first wrong one, and that came with their steps.

    `wrong` marks that step. Those after it are not `judged`, since nobody said whether they are right.
    """
    traces = run.traces.reindex(columns=["id", "problem_id", "step_mode", "first_error_step"])
    traces = traces.assign(question_key=question_keys(run.traces))
    traces = traces[traces["first_error_step"].notna() & (traces["step_mode"] == "supplied")]
    steps = run.steps.merge(traces, on="id")
    first = steps["first_error_step"].astype(int) + 1
    return steps.assign(wrong=steps["step"] == first, judged=(first == 0) | (steps["step"] <= first))


class _Labelled(NamedTuple):
    steps: pd.DataFrame
    groups: dict[str, np.ndarray]

    def where(self, rows: np.ndarray) -> _Labelled:
        return _Labelled(self.steps[rows], {name: values[rows] for name, values in self.groups.items()})

    def apart_from(self, questions: Collection[str]) -> _Labelled:
        return self.where(~self.steps["question_key"].isin(questions).to_numpy())


def _labelled(runs: Iterable[Measured], groups: Collection[str], analysis: Analysis) -> _Labelled | None:
    parts: list[pd.DataFrame] = []
    features = []
    for run in runs:
        if len(steps := labelled_steps(run)):
            steps = with_energy(steps, analysis)
            features.append(step_features(run, steps, groups, skip_missing=True))
            parts.append(steps.assign(trace=[f"{len(parts)}/{each}" for each in steps["id"]]))
    return _Labelled(pd.concat(parts, ignore_index=True), shared_groups(features)) if parts else None


class StepTraining(NamedTuple):
    stack: Stack
    folds: dict[str, int]  # the inner fold of each question that it learned from, by `question_key`
    threshold: float  # the chance of a flaw above which to name a step, for the best out-of-fold F1


def _train(labelled: _Labelled, designs: Sequence[Sequence[str]]) -> list[StepTraining]:
    judged, groups = labelled.where(labelled.steps["judged"].to_numpy())
    questions = judged["question_key"].to_numpy()
    regressions = Regressions(groups, judged["wrong"].to_numpy(), questions)
    folds = dict(zip(questions, regressions.folds.tolist(), strict=True))
    steps, trained = labelled.steps.assign(id=labelled.steps["trace"]), []
    for design in designs:
        stack = regressions.fit(design).stack
        risk = stack.p_wrong(labelled.groups, steps["question_key"].map(folds).to_numpy())
        trained.append(StepTraining(stack, folds, _best_threshold(solutions(steps, risk))))
    return trained


def fit_steps(runs: Sequence[Measured], without: Collection[str] = ()) -> StepTraining | None:
    """From the `runs`' labelled steps, but for the questions `without`. None if they are too few."""
    if (labelled := _labelled(runs, DESIGN, Analysis())) is None:
        return None
    labelled = labelled.apart_from(without)
    wrong = labelled.steps["wrong"][labelled.steps["judged"]]
    return None if min(wrong.sum(), (~wrong).sum()) < FEW else _train(labelled, [list(labelled.groups)])[0]


def step_risks(stack: Stack, measured: Measured, folds: Mapping[str, int] | None = None) -> pd.DataFrame:
    """Each `measured` step's `risk` by a `stack`: its chance of being wrong, if none before it is.

    With the `folds` of the stack's training, a question is scored by regressions that never saw it.
    """
    steps = measured.steps
    if steps.empty:
        return steps[["id", "step"]].assign(risk=0.0)
    held = None
    if folds:
        of_traces = [folds.get(key, -1) for key in question_keys(measured.traces)]
        held = steps["id"].map(dict(zip(measured.traces["id"], of_traces, strict=True))).to_numpy()
    return steps[["id", "step"]].assign(
        risk=stack.p_wrong(step_features(measured, steps, stack.groups), held)
    )


def suspect_steps(steps: pd.DataFrame, risk: np.ndarray | pd.Series) -> pd.Series:
    """By id, which of the `steps` is likeliest to be the first wrong one of its trace.

    `risk` is each step's chance of being wrong if all before it are right.
    """
    ordered = steps[["id", "step"]].assign(risk=risk, safe=1 - risk).sort_values("step", ignore_index=True)
    all_right = ordered.groupby("id")["safe"].cumprod()
    first = ordered["risk"] * all_right.groupby(ordered["id"]).shift(fill_value=1)
    return ordered.loc[first.groupby(ordered["id"]).idxmax()].set_index("id")["step"]


def solutions(steps: pd.DataFrame, risk: np.ndarray | pd.Series) -> pd.DataFrame:
    """A row for each solution of some labelled `steps`, given each one's `risk`.

    `marked` is the first wrong step, or 0 if there is none. `p_flawed` is the chance that there is one,
    and `suspect` the likeliest.
    """
    by_trace = steps.assign(marked=steps["step"] * steps["wrong"], safe=1 - risk).groupby("id")
    found = by_trace.agg(problem_id=("problem_id", "first"), marked=("marked", "max"))
    return found.assign(p_flawed=1 - by_trace["safe"].prod(), suspect=suspect_steps(steps, risk))


def _best_threshold(judged: pd.DataFrame) -> float:
    """ProcessBench's F1 is the harmonic mean of the accuracies on flawed and on flawless solutions."""
    marked, chance, suspect = (judged[name].to_numpy() for name in ("marked", "p_flawed", "suspect"))
    if marked.all():
        return 0.0
    thresholds = np.linspace(0, 1, 101)
    is_right = np.where(chance > thresholds[:, None], suspect, 0) == marked
    flawed, flawless = is_right[:, marked > 0].mean(1), is_right[:, marked == 0].mean(1)
    return float(thresholds[np.argmax(flawed * flawless / np.maximum(flawed + flawless, 1e-9))])


def threshold_of(method: str) -> str:
    """The column of a `step_table` with the chance of a flaw above which that `method` names a step."""
    return f"threshold: {method}"


def step_table(run: Run, analysis: Analysis, training: Sequence[Run] = ()) -> pd.DataFrame:
    """A `run`'s labelled steps as numbers alone, by the `analysis`, with each stack's risk and threshold.

    Those are learned from the other questions of the `training` runs, which `trained_on` then names.
    With no such runs, they are cross-validated.
    """
    tried = STACKS | CANDIDATES if labelled_title(run.dataset) == "MR-GSM8K" else STACKS
    needed = dict.fromkeys(group for design in tried.values() for group in design)
    if (own := _labelled([run], needed, analysis)) is None:
        raise CannotCompute("no trace has both steps and first_error_step")
    steps, questions = own.steps, own.steps["question_key"]
    if not training:
        source, judged = own, np.flatnonzero(steps["judged"])
        splits = stratified_splits(
            steps["wrong"].to_numpy()[judged], questions.to_numpy()[judged], analysis.folds
        )
        held = [set(questions.iloc[judged[test]]) for _, test in splits]
    elif (other := _labelled(training, needed, analysis)) is None:
        raise CannotCompute("no trace of the runs to train on has both steps and first_error_step")
    else:
        source, held = other, [set(questions)]
    stacks = {
        name: used for name, used in tried.items() if set(used) <= own.groups.keys() & source.groups.keys()
    }
    learned = {
        str(column): np.empty(len(steps), np.float32)
        for name in stacks
        for column in (name, threshold_of(name))
    }
    for unseen in held:
        test = questions.isin(unseen).to_numpy()
        features = own.where(test).groups
        for name, trained in zip(
            stacks, _train(source.apart_from(unseen), list(stacks.values())), strict=True
        ):
            learned[name][test] = trained.stack.p_wrong(features)
            learned[threshold_of(name)][test] = trained.threshold
    energies = ["energy", "energy_debiased", "energy_trimmed", "energy_unit", "norm_ratio"]
    measured = steps.filter([*energies, *CONFIDENCES]).astype(np.float32)
    kept = steps[["id", "problem_id", "step", "wrong", "judged", "n_tokens", "depth_profile"]]
    trained_on = ", ".join(labelled_title(other.dataset) for other in training)
    return kept.join(measured).assign(**learned, trained_on=trained_on)


def recorded_step_tables() -> dict[Run, pd.DataFrame]:
    """The `step_table`s that come with the project, each under a run that names it and holds no traces."""
    return recorded_tables(RECORDED_STEPS, "labelled_steps")


def trained_on(table: pd.DataFrame) -> str:
    """The runs that the risks in a `table` from `step_table` learned from, or "" if it is cross-validated."""
    return table["trained_on"].iloc[0] if "trained_on" in table else ""


def step_ranking(table: pd.DataFrame, folds: int = Analysis.folds) -> Ranking:
    """Every score of a `table` from `step_table`, on the judged steps that have an energy.

    `folds` is the number that it was cross-validated with.
    """
    steps = table[table["judged"]].dropna(subset=[column for column, _ in UNTRAINED.values()])
    scores = {method: sign * steps[column].to_numpy(float) for method, (column, sign) in UNTRAINED.items()}
    scores[Method.LOW_ENERGY_FOR_LENGTH] = -beyond_length(steps["energy"], steps["n_tokens"]).to_numpy()
    for method in (method for method in STACKS | CANDIDATES if method in steps):
        risks = steps[method].to_numpy(float)
        scores[method] = risks if trained_on(table) else risks[None]
    return Ranking(steps["wrong"].to_numpy(), scores, steps["problem_id"].to_numpy(), folds)
