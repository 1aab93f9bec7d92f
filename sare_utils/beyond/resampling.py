"""Does writing a trace again from some step mend it? Draws the answers that the chapter puts to a vote."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from sare_utils.beyond.detector import Detector, fit_detector
from sare_utils.beyond.first_error import fit_step_stack, question_key
from sare_utils.beyond.voting import FROM_LOWEST, FROM_RANDOM, FROM_START, FROM_SUSPECT, SAMPLES
from sare_utils.columns import STEP_COLUMNS, Row
from sare_utils.errors import SareError
from sare_utils.inputs.problems import digest
from sare_utils.model import engine
from sare_utils.model.engine.jobs import Activations, Decoding, Request, Transcript
from sare_utils.model.engine.sampling import Sampler
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.loading import load_model
from sare_utils.model.measurement import split_response
from sare_utils.model.meter import Meter
from sare_utils.progress import Progress
from sare_utils.store.comparing import Measured, as_runs, first_samples
from sare_utils.store.folder import RunFolder
from sare_utils.store.manifest import is_scored
from sare_utils.store.run import Run
from sare_utils.text.answers import extract_answer, has_final_answer
from sare_utils.text.grading import grade

log = logging.getLogger(__name__)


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
    """Write the run's last `n` traces again from several steps. Stores and returns a row for each answer.

    The detector of wrong answers is fitted on the run's other traces, and that of wrong steps on
    the `labelled` runs, less these questions. The run's model is loaded on `device`, and writes at most
    `batch_size` traces at once.
    """
    if not isinstance(run, Run):
        raise SareError("Re-sampling stores its draws with the run, so it needs one from `ensure_run`.")
    if is_scored(run.manifest) or "prompt" not in run.traces or run.traces["correct"].isna().any():
        raise SareError(
            f"Re-sampling needs a run from `sare run`, with its questions and answers: {run.path}"
        )
    run = first_samples(run)
    if not 0 < n < len(run.traces):
        raise SareError(f"n must be from 1 to under the run's {len(run.traces)} traces: the rest train.")
    held = run.traces.tail(n)
    detector = _detector_without(held, run, as_runs(labelled))
    first, suspects = detector.p_wrong(run), detector.suspect_steps(run)
    picks = _picks(held, run.steps, suspects)
    plans = {
        (trace["id"], step): _Redraws(digest([trace["id"], step, repr(detector)]), trace, step)
        for trace in held.to_dict("records")
        for step in picks.loc[trace["id"]].tolist()
    }
    with (folder := RunFolder(run.path)).writing():
        done = folder.ids("draws")
        if left := [plan for plan in plans.values() if plan.id not in done]:
            made = run.manifest["generation"]
            lm = load_model(made["model"], dtype=made["dtype"], device=device, revision=made["revision"])
            _draw(lm, run, left, detector, lambda rows: folder.append({"draws": rows}), batch_size)
            folder.merge()
        draws = dict(list(pd.DataFrame(folder.rows("draws")).groupby("id")))
        rows: list[Row] = []
        for trace in held.to_dict("records"):
            own = _answer(trace, trace["response"], len(trace["token_ids"]), first[trace["id"]])
            same = _first_spelling(trace["kind"])
            for strategy, step in picks.loc[trace["id"]].items():
                again = draws[plans[trace["id"], step].id].drop(columns="id").to_dict("records")
                place = {"problem_id": trace["problem_id"], "strategy": strategy, "step": step}
                rows += [
                    place | row | {"draw": draw, "answer": same(row["answer"])}
                    for draw, row in enumerate([own, *again])
                ]
        folder.put("suspects", suspects.rename("suspect_step").reset_index())
        folder.put("resampling", table := pd.DataFrame(rows))
    return table


def _detector_without(held: pd.DataFrame, run: Run, labelled: Sequence[Run]) -> Detector:
    unseen = set(held["question"].map(question_key))
    detector = fit_detector(
        replace(run, traces=run.traces[~run.traces["question"].map(question_key).isin(unseen)])
    )
    for other in labelled:
        detector.require_made_for(*other.measured_by)
    if (step_stack := fit_step_stack(labelled, unseen)) is None:
        raise SareError("The labelled runs have too few first wrong steps on other questions to learn from.")
    return replace(detector, step_stack=step_stack)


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
    detector: Detector,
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
        traces, steps, pooled, _ = meter.take()
        tables = pd.DataFrame(traces), pd.DataFrame(steps, columns=STEP_COLUMNS)
        return detector.p_wrong_of(*tables, lambda: pd.DataFrame(pooled)).item()

    def on_finish(asked: Request, ids: list[int], activations: Activations | None) -> None:
        plan, chance = plans[asked.row], np.nan
        if plan.step == 1 and ids:
            trace = {name: plan.trace[name] for name in ("id", "question_tokens")}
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


def _first_spelling(kind: str) -> Callable[[str], str]:
    """`$18.00` and `18` are one answer, and must vote together."""
    seen: list[str] = []

    def same(answer: str) -> str:
        for other in seen:
            if all(
                grade(f"The final answer is: {a}", b, kind) for a, b in ((answer, other), (other, answer))
            ):
                return other
        if answer:
            seen.append(answer)
        return answer

    return same
