"""Every way of telling a wrong answer, scored on the same traces and folds."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

from sare_utils.analysis.detection import Cases, Splits, stratified_splits
from sare_utils.analysis.methods import Method
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import Ranking, require_both_classes
from sare_utils.beyond.detector import fit_detector
from sare_utils.beyond.feature_groups import GEOMETRY, LAST_STATES, MEAN_STATES, PLAIN, SARE, signals
from sare_utils.beyond.stacking import DESIGN, INNER_FOLDS, fit_expert, fit_stack
from sare_utils.errors import CannotCompute
from sare_utils.store.run import Run, dataset_title

# Beside the paper's baselines: each score's column, and the sign that makes higher mean wrong.
UNTRAINED = {
    Method.QUESTION_LENGTH: ("question_tokens", 1),
    Method.LEAST_LOG_PROBABILITY: ("min_logprob", -1),
    Method.DEEPCONF: ("deepconf", -1),
    Method.COE_R: ("coe_r", -1),
    Method.COE_C: ("coe_c", -1),
}
# Each design that we tried, and its groups of features.
STACKS = {
    Method.PLAIN: PLAIN,
    Method.PLAIN_AND_GEOMETRY: (*PLAIN, *GEOMETRY),
    Method.PLAIN_AND_MEAN_STATES: (*PLAIN, *MEAN_STATES),
    Method.PLAIN_AND_LATE_STATES: (*PLAIN, MEAN_STATES[1], LAST_STATES[1]),
    Method.OURS: DESIGN,
    Method.PLAIN_AND_ALL_STATES: (*PLAIN, *MEAN_STATES, *LAST_STATES),
    Method.EVERYTHING: (*PLAIN, *GEOMETRY, *MEAN_STATES, *LAST_STATES),
}


def alone(group: str) -> str:
    """The key of the score that one `group` of features gives by itself."""
    return f"alone: {group}"


def trained_on(run: Run) -> str:
    """The key of our detector's score when it is fitted on that `run`, and tested on another."""
    return f"trained on {run.path.name}"


def is_design_run(run: Run) -> bool:
    """Whether our detector's design was chosen on this `run`'s model and dataset."""
    return run.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct" and run.dataset in ("gsm8k", "csqa")


def leaderboard(run: Run, learned: pd.DataFrame | None, analysis: Analysis) -> Ranking:
    """All the scores of a `run` by the `analysis`, on the traces that its `learned` scores cover."""
    cases = _covered(run, learned, analysis)
    require_both_classes(cases.wrong, 2 * max(INNER_FOLDS, analysis.folds))
    if learned is None:
        raise CannotCompute("it needs the run's pooled states, or scores recorded with it")
    traces, baselines = cases.traces, cases.baselines()
    scores: dict[str, np.ndarray] = {Method.FLAG_EVERYTHING: np.ones(len(traces))}
    scores.update(baselines.items())
    for method, (column, sign) in UNTRAINED.items():
        scores[method] = sign * traces[column].to_numpy(float)
    scores[Method.SARE_AND_COUNT] = cases.out_of_fold(cases.folds(), baselines[Method.TOKEN_COUNT])
    for key, rows in learned.groupby("method", sort=False):
        scores[key] = rows.pivot(index="repeat", columns="id", values="score")[traces["id"]].to_numpy(float)
    return Ranking(cases.wrong, scores, cases.groups)


def _covered(run: Run, learned: pd.DataFrame | None, analysis: Analysis) -> Cases:
    """A later grader may find an answer in a trace that had none when the scores were recorded."""
    traces = run.traces if learned is None else run.traces[run.traces["id"].isin(learned["id"])]
    return Cases(traces, run.steps, analysis=analysis)


def with_deep_thinking(run: Run, board: Ranking, analysis: Analysis) -> Ranking:
    """A `run`'s `board` by that `analysis`, with the Deep-Thinking Ratio, on the traces that have one."""
    if (ratios := run.extra("deep_thinking")) is None:
        raise CannotCompute("it needs the model again, which the setting `study` asks for")
    ids = _covered(run, None if run.has_pooled else run.extra("scores"), analysis).traces["id"]
    ratio = ids.map(ratios.set_index("id")["ratio"]).to_numpy(float)
    kept = ~np.isnan(ratio)
    scores = {name: np.asarray(score)[..., kept] for name, score in board.scores.items()}
    return Ranking(board.wrong[kept], scores | {Method.DEEP_THINKING: -ratio[kept]}, board.groups[kept])


def learned_scores(runs: Sequence[Run], analysis: Analysis) -> list[pd.DataFrame | None]:
    """For each of the `runs`, the scores that need its pooled hidden states.

    They are computed by the `analysis` if the run has those, and are otherwise as recorded with it.
    """
    cases = {run: Cases(run.traces, run.steps, analysis=analysis) for run in runs if run.has_pooled}
    found: dict[Run, dict[str, np.ndarray]] = {}
    for run in cases:
        with suppress(CannotCompute):
            found[run] = _out_of_fold(cases[run], run.pooled)
    for source in cases:
        if targets := [run for run in found if _can_transfer(source, run)]:
            with suppress(CannotCompute):
                detector = fit_detector(source, analysis.K)
                for run in targets:
                    chances = detector.p_wrong(run)[cases[run].traces["id"]]
                    found[run][trained_on(source)] = chances.to_numpy()[None]
    return [
        _as_table(found[run], cases[run].traces["id"]) if run in found else _recorded(run, runs)
        for run in runs
    ]


def _recorded(run: Run, runs: Sequence[Run]) -> pd.DataFrame | None:
    """A copy that version 0.3 shared names the source of a transfer by its dataset's title."""
    if (scores := run.extra("scores")) is None:
        return None
    sources = [other for other in reversed(runs) if other.checkpoint == run.checkpoint]
    keys = {f"trained on {dataset_title(source.dataset)}": trained_on(source) for source in sources}
    return scores.assign(method=scores["method"].replace(keys))


def _can_transfer(source: Run, target: Run) -> bool:
    shares_questions = source.traces["problem_id"].isin(target.traces["problem_id"]).any()
    return source.measured_by == target.measured_by and not shares_questions


def _as_table(scores: dict[str, np.ndarray], ids: pd.Series) -> pd.DataFrame:
    parts = [
        pd.DataFrame({"id": ids, "repeat": repeat, "method": str(method), "score": row.astype(np.float32)})
        for method, rows in scores.items()
        for repeat, row in enumerate(rows)
    ]
    return pd.concat(parts, ignore_index=True)


def _out_of_fold(cases: Cases, pooled: pd.DataFrame) -> dict[str, np.ndarray]:
    """Every scaling, penalty and weight is fitted inside the fold's training traces."""
    wrong, analysis = cases.wrong, cases.analysis
    require_both_classes(wrong, 2 * max(INNER_FOLDS, analysis.folds))
    groups = signals(cases, pooled)
    scores: dict[str, np.ndarray] = {}
    for repeat, train, test, sare_features in cases.folds():
        groups[SARE] = sare_features.to_numpy()
        inner = stratified_splits(wrong[train], cases.groups[train], INNER_FOLDS)
        experts = {
            name: fit_expert(features[train], wrong[train], inner) for name, features in groups.items()
        }
        unseen = {name: features[test] for name, features in groups.items()}
        found: dict[str, np.ndarray] = {
            Method.PROBE: _probe(groups[MEAN_STATES[1]], wrong, train, test, inner)
        }
        for method, used in STACKS.items():
            found[method] = fit_stack(experts, wrong[train], used).p_wrong(unseen)
        found |= {alone(name): expert.model(unseen[name]) for name, expert in experts.items()}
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
