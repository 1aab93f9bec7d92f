"""Traces that someone else made, from a table or a tool's log, as the table that `measure` takes."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from sare_utils.errors import SareError
from sare_utils.inputs import tool_logs
from sare_utils.inputs.column_roles import TRACE_ROLES, by_role, known_names, nested
from sare_utils.inputs.files import Placed, Record, at_row, read_records, reading
from sare_utils.inputs.golds import gold_fields, settle_golds
from sare_utils.inputs.problems import digest
from sare_utils.settings import Settings
from sare_utils.text.answers import extract_answer
from sare_utils.text.grading import grade
from sare_utils.text.steps import locate

log = logging.getLogger(__name__)
_NEEDED = [("response", "steps", "messages"), ("question", "prompt", "messages")]
_UNKNOWN = ("", "na", "n/a", "nan", "null", "none")
_VERDICTS = {
    **dict.fromkeys(["true", "t", "1", "1.0", "yes", "y", "correct", "right"], True),
    **dict.fromkeys(["false", "f", "0", "0.0", "no", "n", "incorrect", "wrong"], False),
    **dict.fromkeys(_UNKNOWN),
}


def load_traces(
    file: str | Path,
    requests: str | Path | None = None,
    columns: dict[str, str] | None = None,
    kind: str | None = None,
) -> pd.DataFrame:
    """A row for each trace in a file, in its order. `correct` is the file's verdict, else ours, else None.

    `requests` is a batch job's input file. `columns` names a role's column: `{"response": "text"}`.
    `kind` says how to grade, in place of a guess from the gold answers.
    """
    kind = Settings(columns=columns, kind=kind).kind
    records = read_records(file, known_names(TRACE_ROLES, columns))
    asked = read_records(requests, ()) if requests else []
    with reading(file):
        if tool_logs.is_batch(records[0][1]):
            records = tool_logs.batch_traces(records, asked)
        elif requests:
            raise SareError("it is not a batch job's output, so --requests does not apply.")
        elif tool_logs.is_harness(records[0][1]):
            records = tool_logs.harness_traces(records)
        else:
            records = by_role(records, TRACE_ROLES, _NEEDED, columns)
        traces: list[Placed] = []
        for row, (place, record) in enumerate(records):
            with at_row(place):
                traces.append((place, _trace(row, record)))
        settle_golds(traces, kind, each_its_own=True)
    _make_ids_unique([trace for _, trace in traces])
    table = pd.DataFrame([trace | _graded(trace) for _, trace in traces], dtype=object)
    return table.astype({"row": int, "parsed": bool})


def _trace(row: int, record: Record) -> Record:
    question, prompt = record.get("question"), record.get("prompt")
    messages, response = nested(record.get("messages")), record.get("response")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        prompt, messages = None, prompt
    if messages and messages[-1]["role"] == "assistant" and response is None:
        messages, response = messages[:-1], messages[-1:]
    if isinstance(response, list) and len(response) == 1 and isinstance(response[0], dict):
        response = tool_logs.reply_text(response[0])
    steps = _list_of(str, record, "steps")
    if response is None:
        response = "\n\n".join(steps or [])
    response = tool_logs.with_thinking(record.get("thinking"), _text(response, "response"))
    locate(response, steps or [])

    question = None if question is None else _text(question, "question").strip()
    prompt = None if prompt is None else _text(prompt, "prompt")
    messages = [_message(message) for message in messages] if messages else None
    if not (question or prompt or messages):
        raise SareError("it needs a question, a prompt or messages.")
    given_id = record.get("id", row)
    return {
        "id": str(int(given_id) if isinstance(given_id, float) and given_id % 1 == 0 else given_id).strip(),
        "row": row,
        "problem_id": digest(question or prompt or _before_reply(messages or [])),
        "question": question,
        "prompt": prompt,
        "messages": messages,
        "response": response,
        "steps": steps,
        "token_ids": _list_of(int, record, "token_ids"),
        "correct": _verdict(record.get("is_correct")),
        "first_error_step": _step_number(record.get("first_error_step"), steps),
        "written_by": str(record.get("model") or "").strip(),
        "unmeasured": tool_logs.FAILED if record.get("failed") else "",
    } | gold_fields(record)


def _before_reply(messages: list[Record]) -> list[Record]:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _text(cell: Any, role: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise SareError(f"the {role} must be one text, not a {type(cell).__name__}. Give each trace a row.")
    return str(cell)


def _message(message: Record) -> Record:
    role = "system" if message["role"] == "developer" else message["role"]
    return {"role": role, "content": tool_logs.text_of(message.get("content"))}


def _list_of(kind: type, record: Record, role: str) -> list[Any] | None:
    items = nested(record.get(role))
    if items is not None and not (isinstance(items, list) and all(isinstance(i, kind) for i in items)):
        raise SareError(
            f"{role} must be a list of {'texts' if kind is str else 'whole numbers'}, not "
            f"{str(items)[:40]!r}. To ignore that column, pass --column {role}= with no name."
        )
    return items or None


def _verdict(cell: Any) -> bool | None:
    word = str(cell).strip().lower()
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


def _graded(trace: Record) -> Record:
    response, gold, kind, correct = trace["response"], trace["gold"], trace["kind"], trace["correct"]
    answer = None if gold is None else extract_answer(response, kind, trace["choices"])
    ours = correct is None and gold is not None and not trace["unmeasured"]
    if ours:
        correct = grade(response, gold, kind, trace["aliases"], trace["choices"])
    # The paper's grader needs a closing phrase that these traces were not asked for.
    verdicts = {"correct": correct, "correct_paper": correct}
    return verdicts | {"answer": answer or "", "parsed": answer is not None or not ours}
