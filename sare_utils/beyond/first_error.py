"""Which step went wrong first? Features of single steps, and a detector that learns from labelled ones."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from sare_utils.analysis.detection import stratified_splits
from sare_utils.analysis.energies import with_energy
from sare_utils.analysis.methods import Method
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import FEW, Ranking
from sare_utils.beyond.feature_groups import CONFIDENCES, pooled_states
from sare_utils.beyond.stacking import INNER_FOLDS, Stack, fit_expert, fit_stack
from sare_utils.errors import CannotCompute
from sare_utils.locations import RECORDED_STEPS
from sare_utils.store.folder import RunFolder
from sare_utils.store.manifest import read_manifest
from sare_utils.store.run import Run, plain_name

# The groups of features, by their keys in a detector's file.
PLACE, CONFIDENCE, GEOMETRY = "Length and position", "Confidence", "Geometry"
STATES = ("State, middle", "State, late")
# The trace detector's design, step by step. It was fixed before any labelled step was measured.
DESIGN = (PLACE, CONFIDENCE, *STATES)
STACKS = {
    Method.PLACE: (PLACE,),
    Method.STEP_CONFIDENCE: (CONFIDENCE,),
    Method.STEP_GEOMETRY: (GEOMETRY,),
    Method.PLACE_AND_GEOMETRY: (PLACE, GEOMETRY),
    Method.HIDDEN_STATES: STATES,
    Method.OURS: DESIGN,
    Method.OURS_AND_GEOMETRY: (*DESIGN, GEOMETRY),
}
# Scores that need no labels: each one's column, and the sign that makes higher mean wrong.
UNTRAINED = {
    Method.LOW_ENERGY: ("energy", -1),
    Method.LOW_DEBIASED_ENERGY: ("energy_debiased", -1),
    Method.STEP_LENGTH: ("n_tokens", 1),
    Method.POSITION: ("step", 1),
    Method.ENTROPY: ("neg_entropy", -1),
    Method.LEAST_LOG_PROBABILITY: ("min_logprob", -1),
}
_RECORDED_TITLES = {"mr_gsm8k.jsonl": "MR-GSM8K", "processbench_gsm8k.jsonl": "ProcessBench"}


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
    """The steps of a `run`'s traces that name their first wrong one, and that came with their steps.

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
    """By id, which of the `steps` is likeliest to be the first wrong one of its trace.

    `risk` is each step's chance of being wrong if all before it are right.
    """
    ordered = steps[["id", "step"]].assign(risk=risk, safe=1 - risk).sort_values("step", ignore_index=True)
    all_right = ordered.groupby("id")["safe"].cumprod()
    first = ordered["risk"] * all_right.groupby(ordered["id"]).shift(fill_value=1)
    return ordered.loc[first.groupby(ordered["id"]).idxmax()].set_index("id")["step"]


def step_table(run: Run, analysis: Analysis) -> pd.DataFrame:
    """A `run`'s labelled steps as numbers alone, by the `analysis`, with each stack's out-of-fold risk."""
    steps = labelled_steps(run)
    if steps.empty:
        raise CannotCompute("no trace has both steps and first_error_step")
    steps = with_energy(steps, analysis)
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
    energies = ["energy", "energy_debiased", "energy_trimmed", "energy_unit", "norm_ratio"]
    measured = steps.filter([*energies, *CONFIDENCES]).astype(np.float32)
    kept = steps[["id", "problem_id", "step", "wrong", "judged", "n_tokens", "depth_profile"]]
    return kept.join(measured).assign(**{method.value: risk for method, risk in risks.items()})


def recorded_step_tables() -> dict[Run, pd.DataFrame]:
    """The `step_table`s that come with the project, each under a run that names it and holds no traces."""
    tables = {}
    for folder in sorted(file.parent for file in RECORDED_STEPS.glob("*/labelled_steps.parquet")):
        manifest = read_manifest(folder)
        model, dataset = manifest["generation"]["model"], manifest["generation"]["dataset"]
        table = RunFolder(folder).table("labelled_steps").to_pandas()
        run = Run(
            folder,
            manifest,
            traces=table[["id", "problem_id"]].drop_duplicates(),
            steps=table,
            model=model,
            dataset=dataset,
            model_title=plain_name(Path(model).name),
            dataset_title=_RECORDED_TITLES.get(dataset) or plain_name(dataset),
        )
        tables[run] = table
    return tables


def step_ranking(table: pd.DataFrame) -> Ranking:
    """Every score of a `table` from `step_table`, on the judged steps that have an energy."""
    # With `layers`, no step has a debiased energy. That leaves the score out, and not the steps.
    untrained = {method: how for method, how in UNTRAINED.items() if table[how[0]].notna().any()}
    steps = table[table["judged"]].dropna(subset=[column for column, _ in untrained.values()])
    scores = {method: sign * steps[column].to_numpy(float) for method, (column, sign) in untrained.items()}
    scores |= {method: steps[method].to_numpy(float) for method in STACKS}
    return Ranking(steps["wrong"].to_numpy(), scores, steps["problem_id"].to_numpy())
