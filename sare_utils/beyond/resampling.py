"""Does writing a trace again from some step mend it? Draws the answers that the chapter puts to a vote."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from sare_utils.analysis.methods import Method
from sare_utils.beyond import first_error
from sare_utils.beyond.evidence import question_keys
from sare_utils.beyond.feature_groups import features_of
from sare_utils.beyond.stacking import DESIGN, Stack, fit_runs
from sare_utils.beyond.strategies import FROM_LOWEST, FROM_RANDOM, FROM_START, FROM_SUSPECT, SAMPLES
from sare_utils.beyond.voting import same_answers
from sare_utils.columns import STEP_COLUMNS, Row
from sare_utils.errors import CannotCompute, SareError
from sare_utils.inputs.problems import digest
from sare_utils.model import engine
from sare_utils.model.engine.jobs import Activations, Decoding, Request, Transcript
from sare_utils.model.engine.sampling import Sampler
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.loading import load_model
from sare_utils.model.measurement import Measurement, split_response
from sare_utils.model.meter import Meter, token_table
from sare_utils.progress import Progress
from sare_utils.store.comparing import Measured, as_runs, first_samples, require_same_model
from sare_utils.store.folder import RunFolder
from sare_utils.store.manifest import is_scored
from sare_utils.store.run import Run
from sare_utils.text.answers import extract_answer, has_final_answer
from sare_utils.text.grading import grade


@dataclass
class _Redraws:
    """The new endings of one trace, from one step on."""

    id: str
    trace: Row
    step: int
    kept: list[int] = field(default_factory=list)  # the tokens before that step
    rows: list[Row] = field(default_factory=list)

    @property
    def wants_more(self) -> bool:
        """While another draw should bring the tokens spent closer to what the further whole samples cost."""
        if self.step == 1:
            return len(self.rows) < SAMPLES - 1
        whole, spent = len(self.trace["token_ids"]), [row["n_tokens"] for row in self.rows]
        return sum(spent) + np.mean([whole - len(self.kept), *spent]) / 2 < (SAMPLES - 1) * whole


def resample(
    run: Run,
    labelled: Sequence[Measured],
    n: int = 200,
    device: str | None = None,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Answer the run's last `n` questions again from several steps. Stores and returns a row for each answer.

    Of the `labelled` runs, those with labelled steps train the detector of wrong steps. The rest, and the
    run's other traces, train that of wrong answers. Neither sees these questions. Further samples that the
    run holds serve as the whole new answers. Its model is loaded on `device`, and writes at most
    `batch_size` traces at once.
    """
    if not isinstance(run, Run):
        raise SareError("Re-sampling stores its draws with the run, so it needs one from `ensure_run`.")
    if is_scored(run.manifest) or "prompt" not in run.traces or run.traces["correct"].isna().any():
        raise SareError(
            f"Re-sampling needs a run from `sare run`, with its questions and answers: {run.path}"
        )
    if n < 1:
        raise SareError(f"n must be 1 or more, not {n}.")
    held = first_samples(run).traces.tail(n)
    stack, step_stack = _detectors_without(held, run, as_runs(labelled))
    samples = _keeping(run, run.traces["problem_id"].isin(held["problem_id"]))
    samples = _keeping(samples, samples.traces.groupby("problem_id").cumcount() < SAMPLES)
    chances, risks = _p_wrong(stack, samples), first_error.step_risks(step_stack, samples)
    picks = _picks(held, run.steps, first_error.suspect_steps(risks, risks["risk"]))
    plans = {}
    for trace, *further in (
        own.to_dict("records") for _, own in samples.traces.groupby("problem_id", sort=False)
    ):
        for step in picks.loc[trace["id"]].tolist():
            # Only a whole new answer has a p_wrong, so only its draws depend on the detector.
            key = [trace["id"], step, *([len(further), stack.weights.round(4).tolist()] if step == 1 else [])]
            rows = [_first_attempt(sample, chances[sample["id"]]) for sample in further if step == 1]
            plans[trace["id"], step] = _Redraws(digest(key), trace, step, rows=rows)
    with (folder := RunFolder(run.path)).writing():
        done = folder.ids("draws")
        if left := [plan for plan in plans.values() if plan.id not in done and plan.wants_more]:
            made = run.manifest["generation"]
            lm = load_model(made["model"], dtype=made["dtype"], device=device, revision=made["revision"])
            _draw(lm, run, left, stack, lambda rows: folder.append({"draws": rows}), batch_size)
            folder.merge()
        draws: dict[str, list[Row]] = {}
        for row in folder.rows("draws"):
            draws.setdefault(row.pop("id"), []).append(row)
        answers = []
        for trace in held.to_dict("records"):
            own = _answer(trace, trace["response"], len(trace["token_ids"]), chances[trace["id"]])
            for strategy, step in picks.loc[trace["id"]].items():
                plan = plans[trace["id"], step]
                place = {
                    "problem_id": trace["problem_id"],
                    "kind": trace["kind"],
                    "strategy": strategy,
                    "step": step,
                }
                answers += [
                    place | row | {"draw": at} for at, row in enumerate([own, *draws.get(plan.id, plan.rows)])
                ]
        is_present = stack.groups == DESIGN and step_stack.groups == first_error.DESIGN
        table = pd.DataFrame(answers).assign(detector=str(Method.OURS if is_present else Method.FIRST_DESIGN))
        folder.put("resampling", table := table.assign(answer=same_answers(table).tolist()))
    return table


def _keeping(run: Run, rows: pd.Series) -> Run:
    traces = run.traces[rows]
    return replace(run, traces=traces, steps=run.steps[run.steps["id"].isin(traces["id"])])


def _detectors_without(held: pd.DataFrame, run: Run, others: Sequence[Run]) -> tuple[Stack, Stack]:
    """Of wrong answers and of wrong steps."""
    require_same_model(run, others)
    unseen, labelled = (
        set(question_keys(held)),
        [other for other in others if len(first_error.labelled_steps(other))],
    )
    graded = [run, *(other for other in others if other not in labelled and other.path != run.path)]
    try:
        answers = fit_runs([_keeping(each, ~question_keys(each.traces).isin(unseen)) for each in graded])
    except CannotCompute as reason:
        raise SareError(
            f"The other questions cannot train a detector: {reason}. "
            "Lower n, or give another run of this model."
        ) from reason
    if (steps := first_error.fit_steps(labelled, unseen)) is None:
        raise SareError("The labelled runs have too few first wrong steps on other questions to learn from.")
    return answers.stack, steps.stack


def _p_wrong(stack: Stack, measured: Measured) -> pd.Series:
    ids, groups = features_of(measured, stack.groups)
    return pd.Series(stack.p_wrong(groups) if len(ids) else [], ids, float).reindex(measured.traces["id"])


def _first_attempt(sample: Row, p_wrong: float) -> Row:
    """A draw gets no retry, so a stored sample that needed one counts as giving no answer."""
    response = sample["response"] if sample["attempts"] == 1 else ""
    return _answer(sample, response, len(sample["token_ids"]), p_wrong)


def _picks(held: pd.DataFrame, steps: pd.DataFrame, suspects: pd.Series) -> pd.DataFrame:
    """By id, the step that each strategy starts again from. A trace with no steps starts from the first."""
    energies = steps.dropna(subset="energy")
    lowest = energies.loc[energies.groupby("id")["energy"].idxmin()].set_index("id")["step"]
    counts = held.set_index("id")["n_steps"].clip(lower=1)
    chance = pd.Series({each: int(digest([each, "step"]), 16) % count + 1 for each, count in counts.items()})
    picks = {
        FROM_START: 1,
        FROM_LOWEST: lowest,
        FROM_RANDOM: chance,
        FROM_SUSPECT: suspects,
    }
    return pd.DataFrame(picks, index=counts.index).fillna(1).astype(int)


def _draw(
    lm: LanguageModel,
    run: Run,
    plans: list[_Redraws],
    stack: Stack,
    save: Callable[[list[Row]], None],
    batch_size: int | None,
) -> None:
    made, mode, meter = run.manifest["generation"], run.measured_by[2], Meter(lm)
    queue: deque[Request] = deque()

    def request(row: int) -> Request:
        plan = plans[row]
        prompt = lm.encode_prompt(plan.trace["prompt"]) + plan.kept
        limit = min(made["max_new_tokens"] - len(plan.kept), lm.context - len(prompt))
        return Request(row, prompt, limit, int(digest([plan.trace["id"], plan.step, len(plan.rows)]), 16))

    def p_wrong(trace: Row, transcript: Transcript, activations: Activations | None) -> float:
        def add(_: Transcript, found: Activations) -> None:
            meter.add(
                trace,
                split_response(lm, transcript.response, mode, prompt=lm.decode(transcript.prompt)),
                found,
            )

        if activations is None:
            engine.read(lm, [transcript], add)
        else:
            add(transcript, activations)
        traces, steps, pooled, tokens = meter.take()
        tables = pd.DataFrame(traces), pd.DataFrame(steps, columns=STEP_COLUMNS), pd.DataFrame(pooled)
        return _p_wrong(stack, Measurement(*tables, token_table(tokens).to_pandas())).item()

    def on_finish(asked: Request, ids: list[int], activations: Activations | None) -> None:
        plan, chance = plans[asked.row], np.nan
        if plan.step == 1 and ids:
            trace = {name: plan.trace[name] for name in ("id", "question", "question_tokens")}
            trace["response"] = lm.decode(ids)
            chance = p_wrong(trace, Transcript(0, asked.prompt, ids), activations)
        # An empty draw still costs a pass, and must use up the budget.
        plan.rows.append(_answer(plan.trace, lm.decode(plan.kept + ids), max(1, len(ids)), chance))
        if plan.wants_more:
            queue.appendleft(request(asked.row))
        else:
            save([{"id": plan.id} | row for row in plan.rows])
            progress.update()

    for row, plan in enumerate(plans):
        if plan.step > 1:
            ids = [int(token) for token in plan.trace["token_ids"]]
            plan.kept = ids[
                : split_response(lm, ids, mode, prompt=plan.trace["prompt"])
                .alignment.spans[plan.step - 1]
                .first_token
            ]
        queue.append(request(row))
    engine.engine_name(lm)  # its self-check may speak, and should do so above the bar
    with Progress("Re-sampling", len(plans)) as progress:
        sampler = Sampler(made["temperature"], made["top_p"])
        engine.decode(
            lm, Decoding(queue, sampler, lm.stop_ids, on_finish, progress.add_tokens, batch_size, True)
        )


def _answer(trace: Row, response: str, n_tokens: int, p_wrong: float) -> Row:
    kind, choices = trace["kind"], list(trace["choices"])
    parsed = has_final_answer(response, kind, choices)
    return {
        "n_tokens": n_tokens,
        "answer": (parsed and extract_answer(response, kind, choices)) or "",
        "correct": parsed and grade(response, trace["gold"], kind, list(trace["aliases"]), choices),
        "p_wrong": p_wrong,
    }
