"""Which step went wrong first? Features of single steps, and a detector that learns from labelled ones."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from sare_utils.analysis.detection import stratified_splits
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import FEW, Ranking
from sare_utils.beyond.feature_groups import CONFIDENCES, pooled_states
from sare_utils.beyond.stacking import INNER_FOLDS, Stack, fit_expert, fit_stack
from sare_utils.errors import CannotCompute
from sare_utils.store.run import Run

PLACE, CONFIDENCE, GEOMETRY = "Length and position", "Confidence", "Geometry"
STATES = ("State, middle", "State, late")
# The trace detector's design, step by step. It was fixed before any labelled step was measured.
DESIGN = (PLACE, CONFIDENCE, *STATES)
STACKS = {
    PLACE: (PLACE,),
    CONFIDENCE: (CONFIDENCE,),
    GEOMETRY: (GEOMETRY,),
    "Length, position, geometry": (PLACE, GEOMETRY),
    "Hidden states": STATES,
    "Ours": DESIGN,
    "Ours, with geometry": (*DESIGN, GEOMETRY),
}
# Scores that need no labels: each one's column, and the sign that makes higher mean wrong.
UNTRAINED = {
    "Low energy": ("energy", -1),
    "Low debiased energy": ("energy_debiased", -1),
    "Step length": ("n_tokens", 1),
    "Position": ("step", 1),
    "Entropy": ("neg_entropy", -1),
    "Least log-probability": ("min_logprob", -1),
}


def step_signals(steps: pd.DataFrame, pooled: pd.DataFrame) -> dict[str, np.ndarray]:
    """A (steps, features) matrix for each group. `steps` holds whole traces."""
    by_trace = steps.groupby("id", sort=False)
    number, count = steps["step"], by_trace["step"].transform("max")
    sizes = np.log1p(np.column_stack([steps["n_tokens"], number, count]))
    middle, late = pooled_states(pooled, steps["id"], number)
    return {
        PLACE: np.column_stack([sizes, number / count, number == 1, number == count]),
        CONFIDENCE: np.hstack(
            [steps[CONFIDENCES], steps[CONFIDENCES] - by_trace[CONFIDENCES].transform("mean")]
        ),
        GEOMETRY: np.hstack(
            [
                steps[["energy", "energy_debiased"]],
                np.log(np.array(steps["depth_profile"].tolist()).clip(1e-7)),
            ]
        ),
        STATES[0]: middle,
        STATES[1]: late,
    }


def labelled_steps(run: Run) -> pd.DataFrame:
    """The steps of the traces that name their first wrong one. Only supplied steps are surely those meant.

    `wrong` marks that step. Those after it are not `judged`, since nobody said whether they are right.
    """
    traces = run.traces.reindex(columns=["id", "problem_id", "step_mode", "first_error_step"])
    traces = traces[traces["first_error_step"].notna() & (traces["step_mode"] == "supplied")]
    steps = run.steps.merge(traces, on="id")
    first = steps["first_error_step"].astype(int) + 1
    return steps.assign(wrong=steps["step"] == first, judged=(first == 0) | (steps["step"] <= first))


def fit_step_stack(runs: Sequence[Run], without: Collection[str] = ()) -> Stack | None:
    """From the runs' labelled steps, but for those of the questions `without`. None if they are too few."""
    parts, features = [], []
    for run in runs:
        if len(steps := labelled_steps(run)):
            questions = run.traces.set_index("id")["question"].map(question_key)
            used = (steps["judged"] & ~steps["id"].map(questions).isin(without)).to_numpy()
            parts.append(steps[used])
            features.append({name: rows[used] for name, rows in step_signals(steps, run.pooled).items()})
    wrong = np.concatenate([np.empty(0, bool), *(part["wrong"] for part in parts)])
    if min(wrong.sum(), (~wrong).sum()) < FEW:
        return None
    inner = stratified_splits(wrong, np.concatenate([part["problem_id"] for part in parts]), INNER_FOLDS)
    experts = {name: fit_expert(np.vstack([f[name] for f in features]), wrong, inner) for name in DESIGN}
    return fit_stack(experts, wrong, DESIGN)


def question_key(question: object) -> str:
    """Copies of a benchmark differ in spacing and punctuation."""
    return "".join(filter(str.isalnum, str(question).casefold()))


def suspect_steps(steps: pd.DataFrame, risk: np.ndarray) -> pd.Series:
    """By id, the step likeliest to be the first wrong one, from each one's `risk` if all before are right."""
    ordered = steps[["id", "step"]].assign(risk=risk, safe=1 - risk).sort_values("step", ignore_index=True)
    all_right = ordered.groupby("id")["safe"].cumprod()
    first = ordered["risk"] * all_right.groupby(ordered["id"]).shift(fill_value=1)
    return ordered.loc[first.groupby(ordered["id"]).idxmax()].set_index("id")["step"]


def step_table(run: Run, analysis: Analysis) -> pd.DataFrame:
    """A run's labelled steps as numbers alone, with each stack's out-of-fold risk under its name."""
    steps = labelled_steps(run)
    if steps.empty:
        raise CannotCompute("no trace has both steps and first_error_step")
    groups, questions = step_signals(steps, run.pooled), steps["problem_id"].to_numpy()
    judged, wrong = np.flatnonzero(steps["judged"]), steps["wrong"].to_numpy()
    risks = {name: np.empty(len(steps), np.float32) for name in STACKS}
    for train, _ in stratified_splits(wrong[judged], questions[judged], analysis.folds):
        train = judged[train]
        test = ~pd.Series(questions).isin(questions[train]).to_numpy()
        inner = stratified_splits(wrong[train], questions[train], INNER_FOLDS)
        experts = {name: fit_expert(rows[train], wrong[train], inner) for name, rows in groups.items()}
        for name, used in STACKS.items():
            stack = fit_stack(experts, wrong[train], used)
            risks[name][test] = stack.p_wrong({group: groups[group][test] for group in used})
    measured = steps[["energy", "energy_debiased", *CONFIDENCES]].astype(np.float32)
    kept = steps[["id", "problem_id", "step", "wrong", "judged", "n_tokens", "depth_profile"]]
    return kept.join(measured).assign(**risks)


def step_ranking(table: pd.DataFrame) -> Ranking:
    """Every score of a `step_table`, on the judged steps. One too short to have an energy is left out."""
    steps = table[table["judged"]].dropna(subset=[column for column, _ in UNTRAINED.values()])
    scores: Mapping[str, np.ndarray] = {
        **{name: sign * steps[column].to_numpy(float) for name, (column, sign) in UNTRAINED.items()},
        **{name: steps[name].to_numpy(float) for name in STACKS},
    }
    return Ranking(steps["wrong"].to_numpy(), scores, steps["problem_id"].to_numpy())
