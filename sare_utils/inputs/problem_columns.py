"""Which columns hold a problem: its question and gold, and options and passages that the model must see."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs import messages
from sare_utils.inputs.cells import as_list, nested
from sare_utils.inputs.column_roles import (
    CLEAR_GOLDS,
    GOLD_ROLES,
    LISTED_GOLDS,
    SHORT_GOLDS,
    Columns,
    Roles,
    known_names,
    positions_to_letters,
)
from sare_utils.inputs.records import Placed, Record, Table, at_row, column_name
from sare_utils.text.problem_text import as_text

PROBLEM_ROLES = {
    "question": "question problem; query instruction prompt input",
    "context": "context contexts passage passages; paragraph paragraphs",
    **GOLD_ROLES,
    # No model has answered yet, so `answer` is a gold.
    "gold": f"{CLEAR_GOLDS}; answer answer_key target; {SHORT_GOLDS}; {LISTED_GOLDS}; final_answer",
}
_OPTION = re.compile(r"(?P<prefix>option|choice|opt|op|answer|ans|ending|)(?P<mark>[a-z]|\d+)")
_ANSWER_NAMES = known_names({role: PROBLEM_ROLES[role] for role in ("gold", "aliases")}, None)


class ProblemColumns(Columns):
    """The columns of a `table` of problems. `options` are those that hold one option each."""

    def __init__(self, table: Table, roles: Roles, named: Mapping[str, Any] | None = None) -> None:
        super().__init__(table, roles, named)
        has_choices = self.of["choices"] or "choices" in self.named
        self.options = [] if has_choices else self._option_columns()

    def _option_columns(self) -> list[str]:
        """A, B, C, D, or option_a, option_b, or choice1, choice2, and so on."""
        families: dict[str, dict[str, str]] = {}
        for name in self.unused:
            if (option := _OPTION.fullmatch(column_name(name))) and (
                option["prefix"] or option["mark"].isalpha()
            ):
                families.setdefault(option["prefix"], {})[option["mark"]] = name
        for prefix, family in families.items():
            for marks in (ascii_lowercase, map(str, range(26)), map(str, range(1, 27))):
                names = [family[mark] for mark in takewhile(family.__contains__, marks)]
                if len(names) >= 2 and (prefix not in ("", "answer", "ans") or self._are_options(names)):
                    return names
        return []

    def _are_options(self, names: list[str]) -> bool:
        """Columns a and b may as well be the numbers in a sum, and answer1 and answer2 two right answers."""
        golds = [str(cell) for name in self.of["gold"] for cell in self.sample(name)]
        letters = sum(bool(re.fullmatch(r"\W*[A-Za-z]\W*", gold)) for gold in golds)
        return 2 * letters > len(golds) or len(names) >= 4 or names == ["A", "B", "C"]

    def open_to_prompts(self) -> list[str]:
        """The columns that a prompt may name. "The final answer is: {answer}" must not give the gold away."""
        answers = [*self.of["gold"], *self.of["aliases"]]
        return [name for name in self.names if name not in answers and column_name(name) not in _ANSWER_NAMES]

    def problems(self, kind: str | None) -> list[Placed]:
        """The rows by role, with `context` as text, and what else a prompt may name in `other_columns`."""
        rows, names = (
            self.by_role(kind),
            [name for name in self.open_to_prompts() if name not in self.of["question"]],
        )
        for (place, row), (_, record) in zip(rows, self.records, strict=True):
            with at_row(place):
                row["other_columns"] = {name: self._parsed(record.get(name)) for name in names}
                row["context"] = as_text(self._parsed(row.get("context")))
                row["question"] = _question(row.get("question"))
                if self.options:
                    row["choices"] = _options(record, self.options)
        positions_to_letters([row for _, row in rows])
        return rows

    def _parsed(self, cell: Any) -> Any:
        """A spreadsheet holds passages as a printed list. Text such as "[1] A source" stays text."""
        if self.is_spreadsheet and isinstance(cell, str) and re.match(r"""[\[{]+["']""", cell):
            with suppress(SareError):
                return nested(cell)
        return cell


def _question(cell: Any) -> str:
    if messages.is_conversation(as_list(cell)):
        asked = [turn["content"] for turn in messages.turns(cell) if turn["role"] == "user"]
        if len(asked) != 1:
            raise SareError(f"the question is a conversation with {len(asked)} turns by the user. Give one.")
        cell = asked[0]
    if not isinstance(cell, str):
        raise SareError("the question is missing.")
    if cell.strip(" :").lower() in ("total", "sum", "grand total"):
        raise SareError("this is a row of totals, not a question. Remove it.")
    return cell.strip()


def _options(record: Record, names: list[str]) -> list[Any]:
    filled = [name for name in names if name in record]
    if filled != names[: len(filled)]:
        gap = next(name for name in names if name not in record)
        raise SareError(f"the option {gap} is empty, and a later one is not.")
    return [record[name] for name in filled]
