"""Keep a stored run's verdicts those of the present grader. Each trace's row names the grader that it had."""

import logging
from contextlib import suppress
from functools import cache

import pandas as pd
import pyarrow as pa

from sare_utils.columns import Row
from sare_utils.errors import SareError
from sare_utils.inputs.tool_logs import FAILED
from sare_utils.inputs.traces import scored_columns
from sare_utils.store.folder import RunFolder
from sare_utils.store.manifest import is_scored, read_manifest
from sare_utils.text.grading import grade
from sare_utils.text.verdicts import graded_columns, grader_stamp

log = logging.getLogger(__name__)


def current_traces(folder: RunFolder) -> pa.Table:
    """The table of traces, with any that another grader judged graded again. Nothing is written."""
    traces = folder.table("traces")
    if not (stale := _stale_ids(folder)):
        return traces
    regrade = _scored_columns if is_scored(read_manifest(folder.path)) else _generated_columns
    problems = {row["id"]: row for row in folder.rows("problems")}
    rows = traces.select([name for name in traces.column_names if name != "token_ids"]).to_pylist()
    changes = [
        regrade(row | problems[row["id"]]) | {"grader": grader_stamp()} if row["id"] in stale else {}
        for row in rows
    ]
    for name in dict.fromkeys(name for change in changes for name in change):
        column = pa.array(
            [change.get(name, row.get(name)) for row, change in zip(rows, changes, strict=True)]
        )
        if name in traces.column_names:
            traces = traces.set_column(traces.column_names.index(name), name, column)
        else:
            traces = traces.append_column(name, column)
    return traces


def store_verdicts(folder: RunFolder) -> None:
    """Save what `current_traces` finds, so that reading is quick again. A locked or read-only run is left."""
    if not _stale_ids(folder):
        return
    with suppress(SareError, OSError), folder.writing():
        before, after = folder.table("traces", ["correct"]), current_traces(folder)
        folder.put("traces", after)
        pairs = zip(before["correct"].to_pylist(), after["correct"].to_pylist(), strict=True)
        if changed := sum(old != new for old, new in pairs):
            log.info("The grader has changed, and with it %d verdicts in %s", changed, folder.path)


def regraded_answers(answers: pd.DataFrame, traces: pd.DataFrame) -> pd.DataFrame:
    """The table of re-sampled `answers`, which holds no responses, graded by the golds of the `traces`."""
    problems = {row["problem_id"]: row for row in traces.to_dict("records")}

    @cache
    def is_right(problem_id: str, answer: str) -> bool:
        gold, kind, aliases, choices = (
            problems[problem_id][n] for n in ("gold", "kind", "aliases", "choices")
        )
        return bool(answer) and grade(
            f"The final answer is: {answer}", gold, kind, list(aliases), list(choices)
        )

    correct = [
        is_right(row.problem_id, row.answer) if row.problem_id in problems else row.correct
        for row in answers.itertuples()
    ]
    return answers.assign(correct=correct)


def _stale_ids(folder: RunFolder) -> set[str]:
    """The traces that another grader judged, and whose golds are stored."""
    if not folder.file("traces").exists():
        return set()
    rows = folder.rows("traces", ["id", "grader"])
    stale = {row["id"] for row in rows if row.get("grader") != grader_stamp()}
    problems = folder.rows("problems", ["id", "gold"]) if stale else []
    return stale & {row["id"] for row in problems if row["gold"] is not None}


def _generated_columns(trace: Row) -> Row:
    return graded_columns(trace, trace["response"])


def _scored_columns(trace: Row) -> Row:
    """As `load_traces` would give them now, so what the file itself said stands."""
    whose = {name: trace.get(name) for name in ("given_correct", "from_harness")}
    if whose["from_harness"] is None:
        # The run does not say whose verdicts it holds. But only our grader ever marked a trace as not parsed.
        if trace["parsed"]:
            return {}
        whose["from_harness"] = False
    as_in_the_file = {
        # Any other prompt is the reading model's, and says nothing of whether the writer was thinking.
        "prompt": trace["prompt"] if trace.get("prompt_given") else None,
        "unmeasured": trace["unmeasured"] == FAILED,
        "parsed": None if whose["given_correct"] is None else trace["parsed"],
        "correct_paper": None if trace["correct_paper"] == trace["correct"] else trace["correct_paper"],
    }
    return whose | scored_columns(trace | whose | as_in_the_file)
