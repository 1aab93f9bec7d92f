"""Every way of telling a wrong answer, scored on the same traces and folds."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

from sare_utils.analysis.detection import DUMMY, Cases, Splits, make_folds, out_of_fold, stratified_splits
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import Ranking, require_both_classes
from sare_utils.beyond.detector import fit_detector
from sare_utils.beyond.feature_groups import GEOMETRY, LAST_STATES, MEAN_STATES, PLAIN, SARE, signals
from sare_utils.beyond.stacking import DESIGN, INNER_FOLDS, fit_expert, fit_stack
from sare_utils.errors import CannotCompute
from sare_utils.store.run import Run

PROBE, OURS, PUBLISHED, DEEP = "Linear probe", "Ours", "SARE + count", "Deep-Thinking Ratio"
# Beside the paper's baselines: each score's column, and the sign that makes higher mean wrong.
UNTRAINED = {
    "Question length": ("question_tokens", 1),
    "Least log-probability": ("min_logprob", -1),
    "DeepConf": ("deepconf", -1),
    "CoE-R": ("coe_r", -1),
    "CoE-C": ("coe_c", -1),
}
STACKS = {
    "length and confidence": PLAIN,
    "with geometry": (*PLAIN, *GEOMETRY),
    "with the mean states": (*PLAIN, *MEAN_STATES),
    "with the late states": (*PLAIN, MEAN_STATES[1], LAST_STATES[1]),
    OURS: DESIGN,
    "with all states": (*PLAIN, *MEAN_STATES, *LAST_STATES),
    "with everything": (*PLAIN, *GEOMETRY, *MEAN_STATES, *LAST_STATES),
}
ALONE, TRAINED_ON = "alone: ", "trained on "


def is_design_run(run: Run) -> bool:
    """Whether our detector's design was chosen on this model and dataset."""
    return run.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct" and run.dataset in ("gsm8k", "csqa")


def leaderboard(run: Run, learned: pd.DataFrame | None, analysis: Analysis) -> Ranking:
    """All the scores of one run, given its table from `learned_scores`."""
    cases = Cases(run.traces, run.steps)
    require_both_classes(cases.wrong, 2 * max(INNER_FOLDS, analysis.folds))
    ids, traces = cases.traces["id"], cases.traces
    if learned is None or not ids.isin(learned["id"]).all():
        raise CannotCompute("it needs the run's pooled states, or scores recorded for every trace")
    folds, baselines = make_folds(cases, analysis), cases.baselines()
    scores = {
        DUMMY: np.ones(len(ids)),
        **baselines,
        **{name: sign * traces[column].to_numpy(float) for name, (column, sign) in UNTRAINED.items()},
        PUBLISHED: out_of_fold(cases.wrong, folds, cases.energy_features(), baselines["Token count"]),
    }
    for method, rows in learned.groupby("method", sort=False):
        scores[method] = rows.pivot(index="repeat", columns="id", values="score")[ids].to_numpy(float)
    return Ranking(cases.wrong, scores, cases.groups)


def with_deep_thinking(run: Run, board: Ranking) -> Ranking:
    """The run's `leaderboard` on just the traces that have a Deep-Thinking Ratio, with that score added."""
    if (ratios := run.extra("deep_thinking")) is None:
        raise CannotCompute("it needs the model again, which the setting `study` asks for")
    ratio = Cases(run.traces, run.steps).traces["id"].map(ratios.set_index("id")["ratio"]).to_numpy(float)
    kept = ~np.isnan(ratio)
    scores = {name: np.asarray(score)[..., kept] for name, score in board.scores.items()}
    return Ranking(board.wrong[kept], scores | {DEEP: -ratio[kept]}, board.groups[kept])


def learned_scores(runs: Sequence[Run], analysis: Analysis) -> list[pd.DataFrame | None]:
    """For each run, the scores that need its pooled states: computed if it has them, or else as recorded."""
    live = [run for run in runs if (run.path / "pooled.parquet").exists()]
    found: dict[str, dict[str, np.ndarray]] = {}
    cases = {str(run.path): Cases(run.traces, run.steps) for run in live}
    for run in live:
        with suppress(CannotCompute):
            found[str(run.path)] = _out_of_fold(cases[str(run.path)], run.pooled, analysis)
    for source in live:
        targets = [run for run in live if str(run.path) in found and _can_transfer(source, run)]
        if not targets:
            continue
        with suppress(CannotCompute):
            detector = fit_detector(source, analysis.K)
            for run in targets:
                chances = detector.p_wrong(run)[cases[str(run.path)].traces["id"]]
                found[str(run.path)][TRAINED_ON + source.dataset_title] = chances.to_numpy()[None]
    return [
        _as_table(found[key], cases[key].traces["id"])
        if (key := str(run.path)) in found
        else run.extra("scores")
        for run in runs
    ]


def _can_transfer(source: Run, target: Run) -> bool:
    shares_questions = source.traces["problem_id"].isin(target.traces["problem_id"]).any()
    return source.measured_by == target.measured_by and not shares_questions


def _as_table(scores: dict[str, np.ndarray], ids: pd.Series) -> pd.DataFrame:
    parts = [
        pd.DataFrame({"id": ids, "repeat": repeat, "method": method, "score": row.astype(np.float32)})
        for method, rows in scores.items()
        for repeat, row in enumerate(rows)
    ]
    return pd.concat(parts, ignore_index=True)


def _out_of_fold(cases: Cases, pooled: pd.DataFrame, analysis: Analysis) -> dict[str, np.ndarray]:
    """Every scaling, penalty and weight is fitted inside the fold's training traces."""
    wrong = cases.wrong
    require_both_classes(wrong, 2 * max(INNER_FOLDS, analysis.folds))
    groups, energy = signals(cases, pooled), cases.energy_features()
    scores: dict[str, np.ndarray] = {}
    for repeat, train, test, state_features in make_folds(cases, analysis):
        groups[SARE] = np.column_stack([energy, state_features])
        inner = stratified_splits(wrong[train], cases.groups[train], INNER_FOLDS)
        experts = {
            name: fit_expert(features[train], wrong[train], inner) for name, features in groups.items()
        }
        unseen = {name: features[test] for name, features in groups.items()}
        found = {PROBE: _probe(groups[MEAN_STATES[1]], wrong, train, test, inner)}
        for name, used in STACKS.items():
            found[name] = fit_stack(experts, wrong[train], used).p_wrong(unseen)
        found |= {ALONE + name: expert.model(unseen[name]) for name, expert in experts.items()}
        for name, values in found.items():
            scores.setdefault(name, np.empty((analysis.repeats, len(wrong))))[repeat, test] = values
    return scores


def _probe(
    states: np.ndarray, wrong: np.ndarray, train: np.ndarray, test: np.ndarray, inner: Splits
) -> np.ndarray:
    scaled = StandardScaler().fit(states[train]).transform(states)
    penalties = {"C": [1e-4, 1e-3, 1e-2]}
    search = GridSearchCV(LogisticRegression(max_iter=500), penalties, scoring="neg_brier_score", cv=inner)
    return search.fit(scaled[train], wrong[train]).predict_proba(scaled[test])[:, 1]
