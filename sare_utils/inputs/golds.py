"""The right answers in a user's file: their kind, and the form that grading reads."""

import re
from collections import Counter
from string import ascii_uppercase
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs.column_roles import nested
from sare_utils.inputs.files import Placed, Record
from sare_utils.settings import KINDS
from sare_utils.text.answers import read_answer
from sare_utils.text.grading import kind_of_gold
from sare_utils.text.markup import last_boxes
from sare_utils.text.numerals import bare_number, number_value

# A number as a spreadsheet may show it, but not a point such as (3,4).
_LOOKS_NUMERIC = re.compile(
    r"(?!\(.*,\d\d?\))[-\u2212$€£(\s]*\.?\d+(?:[ .'\xa0]\d+|,\d{3})*(?:[,/]\d+)?(?:[eE][+-]?\d+)?[-\s%$€£)]*"
)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]?|(?i:nan|n/a|-?inf)")


def gold_fields(record: Record) -> Record:
    """A row's `gold`, `kind`, `choices` and `aliases`. Of a worked solution, the gold is its answer."""
    gold, kind = record.get("gold"), str(record.get("kind") or "").strip().lower()
    if isinstance(gold, list) and len(gold) == 1:
        gold = gold[0]
    if isinstance(gold, list | dict):
        raise SareError("the answer must be one value. Put other right answers in a column named aliases.")
    if gold is not None:
        boxes = last_boxes(str(gold))
        gold = ((boxes and boxes[-1].content) or str(gold).rpartition("####")[2]).strip() or None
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
    """Give every row a kind, unless it or `kind` names one, and put its gold in the form that grading reads.

    Finished traces are graded `each_its_own` way, by the form of their own gold, and one that comes with a
    verdict needs no readable gold. Questions share one wording, so that the prompt gives no answer's type
    away; numbers and maths are asked for in the same words.
    """
    unnamed = [row for _, row in rows if not (kind or row["kind"] or row["choices"])]
    golds = [row["gold"] for row in unnamed if row["gold"] is not None]
    shared = _shared_kind(golds)
    for place, row in rows:
        gold, is_guess = row["gold"], not (kind or row["kind"])
        row["kind"] = row["kind"] or kind or _guess_kind(row, shared, each_its_own)
        if gold is None or not (fault := _settle(row)):
            continue
        if row.get("correct") is None and not (each_its_own and is_guess and not _is_meant_as_a_number(gold)):
            raise SareError(f"{place}: the answer {gold[:60]!r} {fault}")
        row["kind"] = "text"


def _shared_kind(golds: list[str]) -> str:
    """The kind that suits the file as a whole."""
    kinds = Counter("number" if _LOOKS_NUMERIC.fullmatch(gold) else kind_of_gold(gold) for gold in golds)
    if 3 * (kinds["number"] + kinds["math"]) >= 2 * len(golds):
        return "math" if kinds["math"] else "number"
    return next(iter(kinds)) if len(kinds) == 1 else "text"


def _guess_kind(row: Record, shared: str, each_its_own: bool) -> str:
    gold = row["gold"]
    if row["choices"]:
        return "choice"
    if gold is None:
        return shared
    # Among plain numbers, "3,5" or "#REF!" is a fault to report. Among expressions, "3,5" is two roots.
    if shared == "number" and _is_meant_as_a_number(gold):
        return "number"
    own = kind_of_gold(gold)
    if each_its_own:
        return own if all(kind_of_gold(alias) == own for alias in row["aliases"]) else "text"
    return "number" if shared == "math" and own == "number" else shared


def _is_meant_as_a_number(gold: str) -> bool:
    return bool(_LOOKS_NUMERIC.fullmatch(gold) or _SPREADSHEET_ERROR.fullmatch(gold))


def _settle(row: Record) -> str | None:
    """None once the gold is settled, or else why it cannot be."""
    gold, kind, choices = row["gold"], row["kind"], row["choices"]
    if kind == "number":
        plain = bare_number(gold)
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
