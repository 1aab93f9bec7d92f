"""Every way of telling a wrong answer, scored on the same traces and folds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from sare_utils.analysis.detection import Cases, Fold
from sare_utils.analysis.methods import Method
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import Ranking, require_both_classes
from sare_utils.beyond import first_error
from sare_utils.beyond.evidence import question_keys
from sare_utils.beyond.feature_groups import (
    GEOMETRY,
    LAST_TOKEN_STATES,
    MEAN_STATES,
    NUMBER_CHECKS,
    PLAIN,
    STEP_END_STATES,
    TOKEN_CONFIDENCE,
    features_of,
)
from sare_utils.beyond.learned_rivals import probe, tf_idf, word_counts
from sare_utils.beyond.stacking import (
    DESIGN,
    FIRST_DESIGN,
    INNER_FOLDS,
    Regressions,
    fit_stack,
    shared_groups,
)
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
# Two groups of features that depend on the fold, or on other runs, so that no saved detector has them.
_SARE, _STEP_RISKS = "SARE's features", "step risks"
# The stacks that every run is scored by, as far as it has their groups.
STACKS: dict[str, tuple[str, ...]] = {
    Method.OURS: DESIGN,
    Method.FIRST_DESIGN: FIRST_DESIGN,
    Method.NUMBER_CHECKS: (NUMBER_CHECKS,),
    Method.PLAIN: PLAIN,
    Method.PLAIN_AND_GEOMETRY: (*PLAIN, _SARE, *GEOMETRY),
    Method.OURS_AND_GEOMETRY: (*DESIGN, _SARE, *GEOMETRY),
}
# All else that was tried on the design run.
CANDIDATES: dict[str, tuple[str, ...]] = {
    "+ confidence at numbers": (*FIRST_DESIGN, TOKEN_CONFIDENCE),
    "+ number checks": (*FIRST_DESIGN, NUMBER_CHECKS),
    "+ the last token's hidden state": (*FIRST_DESIGN, *LAST_TOKEN_STATES),
    "+ each step's last token's": (*FIRST_DESIGN, *STEP_END_STATES),
    "+ the response's mean hidden state": (*FIRST_DESIGN, *MEAN_STATES),
    "+ all five": (*DESIGN, *STEP_END_STATES, *MEAN_STATES),
    "+ step risks": (*FIRST_DESIGN, _STEP_RISKS),
}
_ONCE = -1  # the `repeat` of a score that was trained once, on other runs


def trained_on(run: Run, method: Method = Method.OURS) -> str:
    """The key of the score of our detector, by the design `method`, when it is fitted on another `run`."""
    return (
        f"trained on {run.path.name}" if method is Method.FIRST_DESIGN else f"{method}, from {run.path.name}"
    )


def is_design_run(run: Run) -> bool:
    """Whether a design of our detector was chosen on this `run`'s model, dataset and seed."""
    is_ours = (
        run.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct" and run.manifest["generation"].get("seed") == 0
    )
    return is_ours and run.dataset in ("gsm8k", "csqa")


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
    for key, rows in learned.groupby("method", sort=False):
        by_repeat = rows.pivot(index="repeat", columns="id", values="score")[traces["id"]]
        scores[key] = by_repeat.to_numpy(float)[0 if _ONCE in by_repeat.index else slice(None)]
    if Method.SARE_AND_COUNT not in scores:
        scores[Method.SARE_AND_COUNT] = cases.out_of_fold(cases.folds(), baselines[Method.TOKEN_COUNT])
    return Ranking(cases.wrong, scores, cases.groups, analysis.folds)


def judged_traces(run: Run, learned: pd.DataFrame | None, analysis: Analysis) -> pd.DataFrame:
    """The traces of a `run` that its `leaderboard` holds, in order, for that `learned` and `analysis`."""
    return _covered(run, learned, analysis).traces


def _covered(run: Run, learned: pd.DataFrame | None, analysis: Analysis) -> Cases:
    """A later grader may find an answer in a trace that had none when the scores were recorded."""
    traces = run.traces if learned is None else run.traces[run.traces["id"].isin(learned["id"])]
    return Cases(traces, run.steps, analysis=analysis)


def with_deep_thinking(run: Run, board: Ranking, analysis: Analysis) -> Ranking:
    """A `run`'s `board` by that `analysis`, with the Deep-Thinking Ratio, on the traces that have one."""
    if (ratios := run.extra("deep_thinking")) is None:
        raise CannotCompute("it needs the model again, which the setting `study` asks for")
    ids = judged_traces(run, None if run.has_pooled else run.extra("scores"), analysis)["id"]
    ratio = ids.map(ratios.set_index("id")["ratio"]).to_numpy(float)
    kept = ~np.isnan(ratio)
    scores = {name: np.asarray(score)[..., kept] for name, score in board.scores.items()}
    return Ranking(
        board.wrong[kept], scores | {Method.DEEP_THINKING: -ratio[kept]}, board.groups[kept], board.folds
    )


class _Described(NamedTuple):
    run: Run
    cases: Cases
    groups: dict[str, np.ndarray]


def learned_scores(
    runs: Sequence[Run], analysis: Analysis, training: Sequence[Run] = ()
) -> list[pd.DataFrame | None]:
    """For each of the `runs`, the scores that need its questions or its pooled hidden states.

    They are computed by the `analysis` if the run has those, and are otherwise as recorded with it. They are
    cross-validated, unless there are graded `training` runs, whose other questions they then learn from.
    """
    labelled = [run for run in training if len(first_error.labelled_steps(run))]
    described, found = {}, {}
    for run in runs:
        if run.has_pooled:
            stacks = STACKS | CANDIDATES if is_design_run(run) and run.dataset == "gsm8k" else STACKS
            described[run] = own = _described(run, stacks, analysis, labelled)
            others = [_apart_from(other, run) for other in training if other not in labelled]
            if others:
                found[run] = _trained_once(
                    own, [_described(other, stacks, analysis) for other in others], stacks
                )
                continue
            with suppress(CannotCompute):
                require_both_classes(own.cases.wrong, 2 * max(INNER_FOLDS, analysis.folds))
                found[run] = _scores(own.cases, own.groups, own.cases.folds(), stacks)
    for source in described.values():
        for run, rows in _transferred(source, [described[run] for run in found]).items():
            found[run] = pd.concat([found[run], rows], ignore_index=True)
    return [found[run] if run in found else _recorded(run, runs) for run in runs]


def _described(
    run: Run, stacks: Mapping[str, Sequence[str]], analysis: Analysis, labelled: Sequence[Run] = ()
) -> _Described:
    cases = Cases(run.traces, run.steps, analysis=analysis)
    wanted = dict.fromkeys([MEAN_STATES[1], *(group for used in stacks.values() for group in used)])
    groups = features_of(
        run, [name for name in wanted if name not in (_SARE, _STEP_RISKS)], cases, True
    ).groups
    if _STEP_RISKS in wanted and (steps := first_error.fit_steps(labelled)):
        risks = first_error.step_risks(steps.stack, run, steps.folds)
        by_trace = logit(risks["risk"]).groupby(risks["id"]).agg(["first", "mean", "max", "last"])
        by_trace["flawless"] = np.log1p(-risks["risk"]).groupby(risks["id"]).sum()
        groups[_STEP_RISKS] = by_trace.loc[cases.traces["id"]].to_numpy()
    return _Described(run, cases, groups)


def _apart_from(run: Run, other: Run) -> Run:
    return replace(run, traces=run.traces[~question_keys(run.traces).isin(question_keys(other.traces))])


def _trained_once(
    own: _Described, others: list[_Described], stacks: Mapping[str, Sequence[str]]
) -> pd.DataFrame:
    parts = [own, *(other for other in others if len(other.cases.wrong))]

    def joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
        """Two runs may use the same ids."""
        renamed = [table.assign(id=f"{at}/" + table["id"]) for at, table in enumerate(tables[1:])]
        return pd.concat([tables[0], *renamed], ignore_index=True)

    traces, steps = (
        joined([part.cases.traces for part in parts]),
        joined([part.cases.steps for part in parts]),
    )
    cases = Cases(traces.assign(problem_id=question_keys(traces)), steps, analysis=own.cases.analysis)
    test, train = np.split(np.arange(len(cases.wrong)), [len(own.cases.wrong)])
    try:
        require_both_classes(cases.wrong[train], 2 * INNER_FOLDS)
    except CannotCompute as reason:
        raise CannotCompute(f"Cannot train on the other questions of those runs: {reason}.") from reason
    fold = Fold(_ONCE, train, test, cases.features(cases.states(train)))
    sare = cases.chances(np.column_stack([fold.features, cases.baselines()[Method.TOKEN_COUNT]]), train)
    found = _scores(cases, shared_groups([part.groups for part in parts]), [fold], stacks)
    return pd.concat([found, _rows(own.cases.traces["id"], _ONCE, {Method.SARE_AND_COUNT: sare[test]})])


def _scores(
    cases: Cases, groups: dict[str, np.ndarray], folds: list[Fold], stacks: Mapping[str, Sequence[str]]
) -> pd.DataFrame:
    """Every scaling, penalty and weight is fitted inside the fold's training traces."""
    stacks = {name: used for name, used in stacks.items() if set(used) <= {*groups, _SARE}}
    needed = dict.fromkeys(group for used in stacks.values() for group in used)
    wrong, words, parts = cases.wrong, word_counts(cases.traces), []
    for repeat, train, test, sare_features in folds:
        groups = groups | {_SARE: sare_features.to_numpy()}
        regressions = Regressions(
            {name: groups[name][train] for name in needed}, wrong[train], cases.groups[train]
        )
        unseen = {name: groups[name][test] for name in needed}
        found = {name: regressions.fit(used).stack.p_wrong(unseen) for name, used in stacks.items()}
        found[Method.PROBE] = probe(groups[MEAN_STATES[1]], wrong, train, regressions.inner)[test]
        for method, counts in words.items():
            found[method] = tf_idf(counts, wrong, train, regressions.inner)[test]
        parts.append(_rows(cases.traces["id"].iloc[test], repeat, found))
    return pd.concat(parts).sort_values(["method", "repeat", "id"], ignore_index=True)


def _transferred(source: _Described, targets: list[_Described]) -> dict[Run, pd.DataFrame]:
    """Our detector, fitted on the `source`, on the same model's runs of other questions."""
    found, stacks = {}, {}
    for target in targets:
        shares_questions = source.run.traces["problem_id"].isin(target.run.traces["problem_id"]).any()
        if source.run.measured_by != target.run.measured_by or shares_questions:
            continue
        method = (
            Method.OURS if set(DESIGN) <= source.groups.keys() & target.groups.keys() else Method.FIRST_DESIGN
        )
        with suppress(CannotCompute):
            if method not in stacks:
                require_both_classes(source.cases.wrong, 2 * INNER_FOLDS)
                groups = {name: source.groups[name] for name in STACKS[method]}
                stacks[method] = fit_stack(groups, source.cases.wrong, source.cases.groups).stack
            chances = {trained_on(source.run, method): stacks[method].p_wrong(target.groups)}
            found[target.run] = _rows(target.cases.traces["id"], _ONCE, chances)
    return found


def _rows(ids: pd.Series, repeat: int, scores: Mapping[str, np.ndarray]) -> pd.DataFrame:
    return pd.concat(
        pd.DataFrame({"id": ids, "repeat": repeat, "method": str(method), "score": score.astype(np.float32)})
        for method, score in scores.items()
    )


def _recorded(run: Run, runs: Sequence[Run]) -> pd.DataFrame | None:
    """A copy that version 0.3 shared names the source of a transfer by its dataset's title, in repeat 0."""
    if (scores := run.extra("scores")) is None:
        return None
    sources = [other for other in reversed(runs) if other.checkpoint == run.checkpoint]
    keys = {
        f"trained on {dataset_title(each.dataset)}": trained_on(each, Method.FIRST_DESIGN) for each in sources
    }
    repeats = scores["repeat"].mask(scores["method"].str.startswith("trained on "), _ONCE)
    return scores.assign(method=scores["method"].replace(keys), repeat=repeats)
