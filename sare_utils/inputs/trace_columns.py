"""Which columns hold a trace. Names alone cannot say: `solution` is a model's in one file, and a
person's in the next. So the other columns are looked at too, and two plausible readings are refused.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs import messages
from sare_utils.inputs.cells import as_list
from sare_utils.inputs.column_roles import GOLD_ROLES, Columns, refuse_both
from sare_utils.inputs.records import Record, Table, column_name

_RESPONSES = (
    "response completion output generation generated_text model_response model_output generated_solution"
)
_LISTED_RESPONSES = (
    "responses completions outputs generations generated_texts model_responses model_outputs "
    "generated_solutions generated_responses"
)
# These hold a whole response in some files, and only its final answer in others.
_PREDICTIONS = (
    "prediction predictions predict pred preds model_prediction model_answer model_solution "
    "generated_answer generated_response generated_output raw_response raw_output"
)
_UNCLEAR_RESPONSES = "solution trace cot reasoning text"
_LISTED_VERDICTS = "correctness correctness_math_verify; score scores; verdicts rewards acc labels"
TRACE_ROLES = {
    "question": "question problem; query instruction input",
    "prompt": "prompt; origin_prompt",
    "messages": "messages conversation; conversations",
    "system": "",
    "response": f"{_RESPONSES}; {_UNCLEAR_RESPONSES}; {_LISTED_RESPONSES} {_PREDICTIONS} code",
    "thinking": "thinking reasoning_content",
    **GOLD_ROLES,
    "is_correct": "is_correct correct final_answer_correct",
    "id": "id; trace_id; uid; uuid; idx",
    "steps": "steps",
    "step_roles": "step_roles",
    "first_error_step": "first_error_step first_error",
    "token_ids": "token_ids response_token_ids output_token_ids",
    "model": "model model_name; generator; written_by",
    "parsed": "",
    "correct_paper": "",
}

# Words in a column's name.
_ENDS_AS_OUTPUT = re.compile(
    r"(pred|predict|predicted|prediction|generated|generation|output|response|completion|answer|code|sample"
    r"|rollout|attempt|reply|solution)s?$"
)
_THINKING_WORDS = {"reasoning", "think", "thinking", "thought", "thoughts", "cot", "trace", "scratchpad"}
_NOT_A_MODELS = re.compile(
    r"\b(gt|gold|golden|ref|reference|truth|true|correct|expected|target|human|judge|grader|eval|feedback"
    r"|critique|context|passages?|paragraphs?|system|question|problem|prompt|instruction|source|title)\b"
)
_NAMES_A_GOLD = re.compile(
    r"(answer |final )?(gt|gold|golden|ground|truth|true|ref|reference|correct|expected|actual|target"
    r"|labels?)( (truth|final|answer|ans|label|value|option|choice|letter|output|result|solution))*"
)
_PROSE_WORDS = 4


def trace_columns(table: Table, named: Mapping[str, Any] | None) -> Columns:
    """The columns of a `table` of traces. `named` gives some roles their columns outright."""
    columns = Columns(table, TRACE_ROLES, named)
    if "response" not in columns.named:
        columns.of["response"] = []
        columns.of["response"] = _response(columns)
    columns.require("response", "steps", "messages")
    if not any(messages.is_conversation(_value(cell)) for cell in _cells_of(columns, "response")):
        columns.require("question", "prompt", "messages")
    _find_thinking(columns)
    _refuse_other_responses(columns)
    _refuse_other_thinking(columns)
    if columns.find("parsed") and columns.find("problem_id correct_paper"):
        _read_as_our_own(columns)
    _refuse_other_golds(columns)
    if holds_lists(columns) and not columns.of["is_correct"] and "is_correct" not in columns.named:
        found = columns.find(_LISTED_VERDICTS)
        columns.of["is_correct"] = [name for name in found if all(map(_is_verdicts, columns.sample(name)))]
    if columns.is_called("messages", "conversations") and "system" not in columns.named:
        columns.of["system"] = columns.find("system system_prompt")
    return columns


def holds_lists(columns: Columns) -> bool:
    """Whether the responses come in lists. Where a format has lists of its own, text stays text."""
    cells = _cells_of(columns, "response")
    if any(isinstance(cell, list) for cell in cells):
        return True
    may_be_printed = columns.is_spreadsheet or columns.is_called("response", f"{_LISTED_RESPONSES} code")
    return may_be_printed and bool(cells) and all(map(_is_list_of_texts, cells))


def _response(columns: Columns) -> list[str]:
    if usual := columns.find(_RESPONSES):
        return usual
    unclear, likely = columns.find(_UNCLEAR_RESPONSES), _likely_responses(columns)
    # Beside a model's text, `solution` is the reference and `reasoning` is the thinking.
    if likely and all(column_name(name) in ("solution", "reasoning") for name in unclear):
        return likely
    if _replies_in_messages(columns):
        return [name for name in unclear if column_name(name) != "reasoning"]
    if unclear or columns.of["steps"]:
        return unclear
    return columns.find(_PREDICTIONS)


def _likely_responses(columns: Columns) -> list[str]:
    code = [name for name in columns.find("code") if all(map(_is_list_of_texts, columns.sample(name)))]
    predictions = [name for name in columns.find(_PREDICTIONS) if _is_prose(columns, name)]
    return [*(columns.find(_LISTED_RESPONSES) or code), *predictions]


def _find_thinking(columns: Columns) -> None:
    if "thinking" in columns.named:
        return
    # A column of one word, such as "high" or "on", is a setting.
    columns.of["thinking"] = [name for name in columns.of["thinking"] if not _is_setting(columns, name)] or [
        name for name in columns.find("reasoning") if not _is_setting(columns, name)
    ]


def _refuse_other_thinking(columns: Columns) -> None:
    if "thinking" in columns.named or columns.of["thinking"] or not columns.of["response"]:
        return
    response = columns.of["response"][0]
    for name in columns.unused:
        could_be = _THINKING_WORDS & set(_words(name).split()) and not _NOT_A_MODELS.search(_words(name))
        if could_be and _is_prose(columns, name) and _share_within(columns, name, response) < 0.5:
            raise SareError(
                f"{name} could be the model's thinking before {response}, or someone else's. Pass "
                f"--column thinking={name} to score it, or --column thinking= with no name to leave it out."
            )


def _refuse_other_responses(columns: Columns) -> None:
    if "response" in columns.named or not columns.of["response"]:
        return
    chosen = columns.of["response"][0]
    is_unclear = columns.is_called("response", _UNCLEAR_RESPONSES)
    rivals = _likely_responses(columns)
    if is_unclear:
        rivals += [name for name in columns.unused if _could_be_output(columns, name)]
    # A final answer that was read from the response is no rival. But a reference holds every right answer.
    may_be_reference = column_name(chosen) == "solution"
    for name in rivals:
        if may_be_reference and name in columns.find(_PREDICTIONS):
            is_rival = _share_within(columns, chosen, name) < 1
        else:
            is_rival = _share_within(columns, name, chosen) < (1 if may_be_reference else 0.5)
        if is_rival:
            refuse_both("response", chosen, name)
    if _replies_in_messages(columns) and not holds_lists(columns):
        conversation = columns.of["messages"][0]
        for row in columns.rows_with(chosen, conversation):
            reply, response = _final_reply(row[conversation]), "".join(_texts(row[chosen])).strip()
            is_same = (
                response == reply if is_unclear else response.endswith(reply) or reply.endswith(response)
            )
            if reply and not is_same:
                refuse_both("response", chosen, conversation, f", since {conversation} ends in another reply")
    if is_unclear and holds_lists(columns) and any(len(_texts(cell)) > 1 for cell in columns.sample(chosen)):
        raise SareError(
            f"{chosen} holds lists, which could be several responses or the steps of one. "
            f"Say which with --column response={chosen} or --column steps={chosen}."
        )


def _read_as_our_own(columns: Columns) -> None:
    """In a table from `generate` or a run, `answer` is the model's, and `parsed` is known."""
    for role in {"parsed", "correct_paper"} - columns.named:
        columns.of[role] = columns.find(role)
    if columns.is_called("gold", "answer"):
        columns.of["gold"] = []


def _refuse_other_golds(columns: Columns) -> None:
    if not columns.is_called("gold", "answer") or columns.of["steps"]:  # beside steps, a label is a step's
        return
    answer = columns.of["gold"][0]
    for label in columns.unused:
        if not _NAMES_A_GOLD.fullmatch(_words(label)) or _is_prose(columns, label):
            continue
        rows = columns.rows_with(answer, label)
        differs = any(str(row[answer]).strip() != str(row[label]).strip() for row in rows)
        if differs and not any(_is_verdicts(row[label]) for row in rows):
            raise SareError(
                f"{answer} and {label} could each be the gold. Pass --column gold={answer} if it is. "
                f"If {answer} is the model's, pass --column gold={label} or --column is_correct={label}, "
                f"and --column response={answer} if the other text is only its thinking."
            )


def _cells_of(columns: Columns, role: str) -> list[Any]:
    return [cell for name in columns.of[role] for cell in columns.sample(name)]


def _value(cell: Any) -> Any:
    return as_list(cell) or cell


def _is_list_of_texts(cell: Any) -> bool:
    items = as_list(cell)
    return items is not None and all(
        isinstance(item, str) or _texts(item) for item in items if item is not None
    )


def _is_verdicts(cell: Any) -> bool:
    items = as_list(cell)
    return items is not None and all(item in (0, 1, None) for item in items)


def _texts(cell: Any) -> list[str]:
    """The texts of a cell that is one, or is a list of texts or of messages."""
    value, texts = _value(cell), []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str | dict):
            with suppress(SareError, TypeError, AttributeError):  # an object that is no message
                texts.append(messages.reply_text(item))
    return texts or ([cell] if isinstance(cell, str) else [])


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)).lower()


def _is_prose(columns: Columns, name: str) -> bool:
    texts = [text for cell in columns.sample(name) for text in _texts(cell)]
    long = [
        len(text.split(None, _PROSE_WORDS)) >= _PROSE_WORDS or "\\boxed" in text or _is_chinese_prose(text)
        for text in texts
    ]
    return bool(texts) and 2 * sum(long) >= len(texts)


def _is_chinese_prose(text: str) -> bool:
    return "\u3002" in text  # it has no spaces to count words by, but has its own full stop


def _is_setting(columns: Columns, name: str) -> bool:
    words = ("true", "false", "on", "off", "yes", "no", "none", "minimal", "low", "medium", "high")
    return all(not _texts(cell) or str(cell).strip().lower() in words for cell in columns.sample(name))


def _could_be_output(columns: Columns, name: str) -> bool:
    cells = columns.sample(name)
    if _NOT_A_MODELS.search(_words(name)) or _NAMES_A_GOLD.fullmatch(_words(name)):
        return False
    if _ENDS_AS_OUTPUT.search(_words(name)):
        return any(map(_texts, cells))
    varies = len(cells) == 1 or any(cell != cells[0] for cell in cells)
    return varies and _is_prose(columns, name)


def _share_within(columns: Columns, part: str, whole: str) -> float:
    """The share of rows in which every text of the column `part` is found in the column `whole`."""
    rows = columns.rows_with(part, whole)
    found = [all(text.strip() in "\n".join(_texts(row[whole])) for text in _texts(row[part])) for row in rows]
    return sum(found) / len(rows) if rows else 0.0


def _final_reply(cell: Any) -> str:
    """The assistant's last turn, or "" if it has none. A faulty cell is reported later, with its row."""
    with suppress(SareError, TypeError, LookupError, AttributeError):
        last: Record = messages.turns(cell)[-1]
        if last["role"] == "assistant":
            return last["content"].strip()
    return ""


def _replies_in_messages(columns: Columns) -> bool:
    return any(map(_final_reply, _cells_of(columns, "messages")))
