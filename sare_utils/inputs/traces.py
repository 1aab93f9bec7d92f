"""Traces that someone else made, from a table or a tool's log, as the table that `measure` takes."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import pandas as pd

from sare_utils.errors import SareError
from sare_utils.inputs import messages, sources, tool_logs
from sare_utils.inputs.cells import as_list, nested
from sare_utils.inputs.column_roles import known_names, positions_to_letters
from sare_utils.inputs.golds import gold_fields, settle_golds
from sare_utils.inputs.joined_golds import join_golds, read_golds
from sare_utils.inputs.records import Placed, Record, Table, at_row, digest, reading, require_readable, row_id
from sare_utils.inputs.sources import Source
from sare_utils.inputs.trace_columns import TRACE_ROLES, holds_lists, trace_columns
from sare_utils.settings import InputSettings
from sare_utils.text.grading import judge
from sare_utils.text.response import with_thinking
from sare_utils.text.steps import locate

log = logging.getLogger(__name__)
_UNKNOWN = ("", "na", "n/a", "nan", "null", "none")
_VERDICTS = {
    **dict.fromkeys(["true", "t", "1", "1.0", "yes", "y", "correct", "right"], True),
    **dict.fromkeys(["false", "f", "0", "0.0", "no", "n", "incorrect", "wrong"], False),
    **dict.fromkeys(_UNKNOWN),
}
# Beside a list of responses, these roles hold a list too, with an item for each response.
_EACH_RESPONSES = ("is_correct", "thinking", "first_error_step", "steps", "step_roles", "token_ids")
# A scored run is named after what the file says, so that a new grader does not make a new run.
_GRADED = ["correct", "correct_paper", "answer", "parsed"]


def load_traces(
    file: Source,
    requests: Source | None = None,
    columns: dict[str, str] | None = None,
    kind: str | None = None,
    golds: Source | None = None,
) -> pd.DataFrame:
    """A row for each trace, in the given order. `correct` is the file's verdict, else ours, else None.

    `file` is a file, a folder, a Hub dataset's id, a DataFrame or a `datasets.Dataset`. `requests` is a batch
    job's input, and `golds` a table of golds or verdicts for each `custom_id`. `columns` names a role's
    column: `{"response": "text"}`. `kind` says how to grade, in place of a guess from the gold answers.
    The file's own verdict is also in `given_correct`.
    """
    kind, label = InputSettings(columns=columns, kind=kind).kind, sources.label(file)
    table, asked = sources.open_table(file, known_names(TRACE_ROLES, columns)), _requests(requests)
    with reading(label):
        records, is_log = _records(table, label, asked, columns, kind)
    # A log has no columns to name, so the names are those of its golds.
    joined = None if golds is None else read_golds(golds, columns if is_log else None, kind)
    with reading(label):
        if joined is not None:
            join_golds(records, joined)
        traces: list[Placed] = []
        for row, (place, record) in enumerate(records):
            require_readable(place, record)
            with at_row(place):
                traces.append((place, _trace(row, record)))
        settle_golds(traces, kind, each_its_own=True)
    _make_ids_unique([trace for _, trace in traces])
    found = pd.DataFrame([trace | scored_columns(trace) for _, trace in traces], dtype=object)
    found = found.astype({"row": int, "parsed": bool, "from_harness": bool})
    return found if found["step_roles"].notna().any() else found.drop(columns="step_roles")


def traces_name(file: Source, traces: pd.DataFrame) -> str:
    """What a run calls the `traces` of a `file`. A table in memory keeps its name when its labels change."""
    return sources.short_name(file) if sources.is_named(file) else sources.table_name(traces["response"])


def traces_digest(traces: pd.DataFrame) -> str:
    """What tells one result of `load_traces` from another."""
    return digest([digest(row) for row in traces.drop(columns=_GRADED).to_dict("records")])


def _standing_verdict(given: bool | None, ours: bool | None, from_harness: bool) -> bool | None:
    """A trace's `correct`. The `given` verdict stands, but a harness's exact match misses right answers."""
    if given is None or (from_harness and ours):
        return ours
    return given


def _requests(source: Source | None) -> list[Placed]:
    if source is None:
        return []
    requests = sources.all_rows(source)
    with reading(sources.label(source)):
        tool_logs.refuse_other_formats(requests[0][1])
    return requests


def _records(
    table: Table, label: str, requests: list[Placed], named: Mapping[str, str] | None, kind: str | None
) -> tuple[list[Placed], bool]:
    """A record for each trace, with its cells under the roles' names, and whether they are a tool's log."""
    rows = iter(table.rows)
    first = next(rows)
    table = table._replace(rows=chain([first], rows))
    tool_logs.refuse_other_formats(first[1])
    if tool_logs.is_batch(first[1]):
        log.info("Reading %s as a batch job: response=choices, with each request's prompt.", label)
        return tool_logs.batch_traces(table.rows, requests), True
    if requests:
        raise SareError("it is not a batch job's output, so --requests does not apply.")
    if tool_logs.is_harness(first[1]):
        log.info(
            "Reading %s as lm-evaluation-harness's: prompt=arguments, response=resps, gold=target.", label
        )
        return tool_logs.harness_traces(table.rows), True
    columns = trace_columns(table, named)
    records, has_lists = [], holds_lists(columns)
    given = columns.by_role(kind)
    positions_to_letters([record for _, record in given if "is_correct" not in record])
    for row, (place, record) in enumerate(given):
        with at_row(place):
            record["id"] = row_id(record.get("id", row))
            records += [(place, each) for each in (_one_for_each(record) if has_lists else [record])]
    columns.report(label)
    return records, False


def _one_for_each(record: Record) -> Iterator[Record]:
    """A record for each response in a list."""
    responses = as_list(record.get("response"))
    if not responses or _is_one_reply(responses):
        yield record if responses is None else record | {"response": responses or ""}
        return
    if not all(isinstance(each, str | dict | list | None) for each in responses):
        raise SareError(f"the responses must be texts or messages, not {str(responses)[:40]!r}.")
    lists = {role: _for_each(record, role, len(responses)) for role in _EACH_RESPONSES if role in record}
    if (models := as_list(record.get("model"))) and len(models) == len(responses):
        lists["model"] = models
    for index, response in enumerate(responses):
        name = record["id"] if len(responses) == 1 else f"{record['id']}-{index}"
        own = {role: cells[index] for role, cells in lists.items()}
        if isinstance(response, dict) and response.keys() & {"is_correct", "correct"}:
            own["is_correct"] = response.get("is_correct", response.get("correct"))
        yield record | own | {"id": name, "custom_id": record["id"], "response": response or ""}


def _is_one_reply(items: list[Any]) -> bool:
    """Whether a list is a conversation, or the parts of one message."""
    is_part = (isinstance(item, dict) and bool(item.get("type") or item.get("channel")) for item in items)
    return messages.is_conversation(items) or all(is_part)


def _for_each(record: Record, role: str, count: int) -> list[Any]:
    cells = as_list(record[role])
    is_a_list_itself = role in ("steps", "step_roles", "token_ids")
    if cells is None or (is_a_list_itself and not any(isinstance(cell, list) for cell in cells)):
        cells = [record[role]]
    if len(cells) != count:
        raise SareError(
            f"it has {count} responses, and {role} has {len(cells)}. Give one for each, or pass "
            f"--column {role}= with no name."
        )
    return cells


def _trace(row: int, record: Record) -> Record:
    steps, roles = _list_of(str, record, "steps"), _list_of(str, record, "step_roles")
    question, prompt, turns, response = _exchange(record)
    if response is None:
        response = "\n\n".join(steps or [])
    thinking = record.get("thinking")
    thinking = "\n\n".join(thinking) if isinstance(thinking, list) else _text(thinking, "thinking")
    if thinking and not response.lstrip().startswith(thinking.strip()):
        response = with_thinking(thinking, response)
    locate(response, steps or [])
    if roles and len(roles) != len(steps or []):
        raise SareError(f"it has {len(steps or [])} steps, and {len(roles)} step_roles. Give one for each.")
    if not (question or prompt or turns):
        raise SareError("it needs a question, a prompt or messages.")
    before_reply = turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
    given = _verdict(record.get("is_correct"))
    return {
        "id": record["id"],
        "row": row,
        "problem_id": digest(question or prompt or before_reply),
        "question": question,
        "prompt": prompt,
        "messages": turns or None,
        "response": response,
        "steps": steps,
        "step_roles": roles,
        "token_ids": _list_of(int, record, "token_ids"),
        "correct": given,
        "given_correct": given,
        "from_harness": record.get("from_harness", False),
        "correct_paper": _verdict(record.get("correct_paper")),
        "parsed": _verdict(record.get("parsed")),
        "first_error_step": _step_number(record.get("first_error_step"), steps),
        "written_by": str(record.get("model") or "").strip(),
        "unmeasured": tool_logs.FAILED if record.get("failed") else "",
    } | gold_fields(record)


def _exchange(record: Record) -> tuple[str | None, str | None, list[Record], str | None]:
    """The question, the prompt, the turns before the response, and the response."""
    question, prompt, response = record.get("question"), record.get("prompt"), record.get("response")
    turns = messages.turns(record.get("messages"))
    if messages.is_conversation(as_list(question)):
        question, turns = None, turns or messages.turns(question)
    if messages.is_conversation(as_list(prompt)):
        prompt, turns = None, messages.turns(prompt)
    if isinstance(response, list) and (messages.is_conversation(response) or response[0].get("channel")):
        later = messages.turns(response)
        turns, response = (turns + later if later[0]["role"] == "assistant" else later), None
    elif isinstance(response, list):
        response = {"content": response}
    response = None if response is None else messages.reply_text(response)

    if turns and turns[-1]["role"] == "assistant":
        reply = messages.reply_text(turns[-1])
        if response is None or (response.strip() and reply != response and reply.endswith(response)):
            turns, response = turns[:-1], reply  # it may have the thinking that the response lacks
        elif "custom_id" in record or not response.endswith(turns[-1]["content"]):
            turns = turns[:-1]  # a reference, or another of several responses
    if turns and "system" in record and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": _text(record["system"], "system")}, *turns]
    question = _text(question, "question")
    return question and question.strip(), _text(prompt, "prompt"), messages.without_thinking(turns), response


def _text(cell: Any, role: str) -> str | None:
    if isinstance(cell, list | dict | bytes):
        raise SareError(f"the {role} must be one text, not a {type(cell).__name__}.")
    return None if cell is None else str(cell)


def _list_of(kind: type, record: Record, role: str) -> list[Any] | None:
    advice = f"To ignore that column, pass --column {role}= with no name."
    try:
        items = nested(record.get(role))
    except SareError as error:
        raise SareError(f"{error} {advice}") from error
    if items is not None and not (isinstance(items, list) and set(map(type, items)) <= {kind}):
        what = "texts" if kind is str else "whole numbers"
        raise SareError(f"{role} must be a list of {what}, not {str(items)[:40]!r}. {advice}")
    return items or None


def _verdict(cell: Any) -> bool | None:
    word = str(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell).strip().lower()
    if word not in _VERDICTS:
        raise SareError(f"is_correct must be true, false or empty, not {str(cell)[:40]!r}.")
    return _VERDICTS[word]


def _step_number(cell: Any, steps: list[str] | None) -> int | None:
    number = str(cell).strip().lower().removesuffix(".0")
    if number in _UNKNOWN:
        return None
    if (number != "-1" and not number.isdecimal()) or int(number) >= (len(steps) if steps else 10**6):
        raise SareError(f"first_error_step must be -1, or a step counted from 0, not {str(cell)[:40]!r}.")
    return int(number)


def _make_ids_unique(traces: list[Record]) -> None:
    """An id often names the question, which several traces share."""
    taken, seen = {trace["id"] for trace in traces}, Counter[str]()
    for trace in traces:
        name = trace["id"]
        seen[name] += 1
        if seen[name] > 1:
            while (unique := f"{name}#{seen[name]}") in taken:
                seen[name] += 1
            trace["id"] = unique
    if repeats := len(traces) - len(taken):
        log.warning("%d rows repeat an id, and have #2, #3 and so on added to it.", repeats)


def scored_columns(trace: Record) -> Record:
    """The verdicts of a `trace` from a file. Its `correct_paper` and `parsed` stand, unless they are None."""
    given, from_harness = trace["given_correct"], trace["from_harness"]
    answer, ours = "", None
    if trace["gold"] is not None and not trace["unmeasured"]:
        # Comparing expressions is slow, so it is left out where the given verdict stands either way.
        gold = trace["gold"] if given is None or (from_harness and not given) else None
        prompt = trace["prompt"] or ""
        judged = judge(trace["response"], gold, trace["kind"], trace["aliases"], trace["choices"], prompt)
        answer, ours = judged.answer, judged.correct
    correct = _standing_verdict(given, ours, from_harness)
    parsed = bool(answer) or given is not None or ours is None
    return {
        "correct": correct,
        # The paper's grader needs a closing phrase that these traces were not asked for.
        "correct_paper": correct if trace["correct_paper"] is None else trace["correct_paper"],
        "answer": answer,
        "parsed": parsed if trace["parsed"] is None else trace["parsed"],
    }
