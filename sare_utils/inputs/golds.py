"""The right answers in a user's file: their kind, and the form that grading reads."""

import re
from string import ascii_uppercase
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs.column_roles import nested
from sare_utils.inputs.files import Placed, Record
from sare_utils.settings import KINDS
from sare_utils.text.answers import last_boxed, number_value, read_answer

_LOOKS_NUMERIC = re.compile(r"[-\u2212$€£(\s]*\.?\d+(?:[ .,/'\xa0]\d+)*(?:[eE][+-]?\d+)?[-\s%$€£)]*")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]?|(?i:nan|n/a|-?inf)")


def gold_fields(record: Record) -> Record:
    """A row's `gold`, `kind`, `choices` and `aliases`. Of a worked solution, the gold is its answer."""
    gold, kind = record.get("gold"), str(record.get("kind") or "").strip().lower()
    if isinstance(gold, list | dict):
        raise SareError("the answer must be one value. Put other right answers in a column named aliases.")
    if gold is not None:
        gold = (last_boxed(str(gold)) or str(gold).rpartition("####")[2]).strip() or None
    if kind and kind not in KINDS:
        raise SareError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    choices, aliases = _texts(record.get("choices")), _texts(record.get("aliases"))
    return {"gold": gold, "kind": kind, "choices": choices, "aliases": aliases}


def _texts(cell: Any) -> list[str]:
    """A list, the Hub's {"text": [...]}, or texts between bars."""
    value = nested(cell)
    if isinstance(value, str):
        value = value.split("|")
    if isinstance(value, dict):
        value = value["text"]
    return [] if value is None else [str(text).strip() for text in value]


def settle_golds(rows: list[Placed], kind: str | None, each_its_own: bool = False) -> None:
    """Give every row a kind, and put its gold in the form that grading reads.

    Questions share one kind, so that the prompt gives no answer's type away. Finished traces may be
    graded `each_its_own` way, and one that comes with a verdict needs no readable gold.
    """
    usual = kind or _kind_of([row for _, row in rows])
    for place, row in rows:
        gold, is_guess = row["gold"], not (kind or row["kind"])
        row["kind"] = row["kind"] or usual
        if gold is None or not (fault := _settle(row)):
            continue
        is_words = not (_LOOKS_NUMERIC.fullmatch(gold) or _SPREADSHEET_ERROR.fullmatch(gold))
        if row.get("correct") is None and not (each_its_own and is_guess and is_words):
            raise SareError(f"{place}: the answer {gold[:60]!r} {fault}")
        row["kind"] = "text"


def _kind_of(rows: list[Record]) -> str:
    golds = [row["gold"] for row in rows if row["gold"] is not None and not row["kind"]]
    if any(row["choices"] for row in rows) or (golds and all(re.fullmatch("[A-E]", gold) for gold in golds)):
        return "choice"
    if any(re.search(r"\\[a-z]|\^", gold) for gold in golds):
        return "math"
    # Mostly numbers is numbers, so that a stray cell is an error, not a change to every row's grading.
    if 3 * sum(bool(_LOOKS_NUMERIC.fullmatch(gold)) for gold in golds) >= 2 * len(golds):
        return "number"
    return "boolean" if all(gold.lower() in ("yes", "no", "true", "false") for gold in golds) else "text"


def _settle(row: Record) -> str | None:
    """None once the gold is settled, or else why it cannot be."""
    gold, kind, choices = row["gold"], row["kind"], row["choices"]
    if kind == "number":
        plain = re.sub(r"^(-?)[$€£]\s*|\s*[%$€£]$", r"\1", gold)
        if number_value(plain) is None:
            return "is not a plain number. Write 1234.5, with a decimal point, or pass --kind text."
        row["gold"] = plain
    elif kind in ("choice", "boolean"):
        if len(choices) > len(ascii_uppercase):
            return "has more than 26 options."
        named = gold in choices and len(gold) > 1
        read = ascii_uppercase[choices.index(gold)] if named else read_answer(gold, kind, choices)
        if read is None:
            return "is no option's letter or text." if kind == "choice" else "is not yes, no, true or false."
        row["gold"] = read
    return None
