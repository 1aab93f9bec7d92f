"""Which of a file's columns holds what, whatever its owner called it."""

import logging
import re
from collections.abc import Mapping
from datetime import datetime, time
from string import ascii_uppercase
from typing import Any, NoReturn

from sare_utils.errors import SareError
from sare_utils.inputs.cells import as_list, nested
from sare_utils.inputs.records import Placed, Record, Table, at_row, characters, column_name

log = logging.getLogger(__name__)
# A role's names. Those after a semicolon have other meanings too, and count only if none before it is there.
Roles = Mapping[str, str]
CLEAR_GOLDS = (
    "gold gold_answer ground_truth reference reference_answer correct_answer expected expected_answer"
)
SHORT_GOLDS = "gt gt_answer true_answer ground_truth_answer golden_answer"
LISTED_GOLDS = "golden_answers gold_answers answers"
GOLD_ROLES = {
    "gold": f"{CLEAR_GOLDS}; {SHORT_GOLDS}; answer answer_key target; {LISTED_GOLDS}",
    "kind": "kind",
    "choices": "choices options",
    "aliases": "aliases answer_aliases",
}
_SAMPLE_ROWS = 200
_ONE_COMMA = re.compile(r"[^\w,.]*(\d+),(\d+)[^\w,.]*")
_DECIMAL_POINT = re.compile(r"[^\w,.]*(?:[\d,]*\.\d+|\d+,\d{3},[\d,]+)[^\w,.]*")


def known_names(roles: Roles, named: Mapping[str, Any] | None) -> set[str]:
    """Every name, as `column_name` gives it, of a column that could fill one of the `roles` or is `named`."""
    usual = " ".join(roles.values()).split()
    return {column_name(str(name)) for name in [*usual, *(named or {}).values()]}


class Columns:
    """A table's columns, and the role that each has been given.

    `of[role]` lists a role's columns: several, if rows differ in what they call it. `named` gives a role
    its column outright, or with an empty name leaves it without one. The other `roles` are found by name.
    """

    def __init__(self, table: Table, roles: Roles, named: Mapping[str, Any] | None = None) -> None:
        self.records = list(table.rows)
        self.is_spreadsheet, self.has_semicolons = table.is_spreadsheet, table.has_semicolons
        self.names = list({name: None for _, record in self.records for name in record})
        self.of: dict[str, list[str]] = {}
        by_name = {column_name(role): role for role in roles}
        for role, name in (named or {}).items():
            if column_name(role) not in by_name:
                raise SareError(f"a column cannot be named for {role!r}. The roles are: {', '.join(roles)}.")
            self.of[by_name[column_name(role)]] = self._named(str(name)) if name else []
        self.named = set(self.of)
        self.of = {role: self.of[role] if role in self.named else self.find(roles[role]) for role in roles}

    def _named(self, name: str) -> list[str]:
        if name in self.names:
            return [name]
        if found := [each for each in self.names if column_name(each) == column_name(name)]:
            return found
        for _, record in self.records:  # reward_model.ground_truth is a field within a column
            cell: Any = record
            for key in name.split("."):
                cell = nested(cell).get(key) if isinstance(nested(cell), dict) else None
            if cell is not None:
                record[name] = cell
        if not self.sample(name):
            raise SareError(f"it has no filled column named {name}. It has: {self._listing()}.")
        return [name]

    def _listing(self) -> str:
        return ", ".join(sorted(name[:30] for name in self.names)[:20])

    @property
    def unused(self) -> list[str]:
        """The columns that have no role."""
        return [name for name in self.names if not any(name in names for names in self.of.values())]

    def find(self, tiers: str) -> list[str]:
        """The unused columns that have the first of the `tiers` of names that any has."""
        unused = self.unused
        for tier in tiers.split(";"):
            wanted = map(column_name, tier.split())
            if found := [name for each in wanted for name in unused if column_name(name) == each]:
                return found
        return []

    def is_called(self, role: str, names: str) -> bool:
        """Whether we chose the column of `role` ourselves, by one of these `names`."""
        wanted = {column_name(name) for name in names.replace(";", " ").split()}
        return role not in self.named and any(column_name(name) in wanted for name in self.of[role])

    def rows_with(self, *names: str) -> list[Record]:
        """The first rows in which all these columns are filled."""
        rows = []
        for _, record in self.records:
            if all(name in record for name in names):
                rows.append(record)
                if len(rows) == _SAMPLE_ROWS:
                    break
        return rows

    def sample(self, name: str) -> list[Any]:
        """The first filled cells of a column."""
        return [record[name] for record in self.rows_with(name)]

    def require(self, *roles: str) -> None:
        """Refuse the table unless one of these `roles` has a column."""
        if not any(self.of[role] for role in roles):
            raise SareError(
                f"it needs a filled column named {' or '.join(roles)}. It has: {self._listing()}. "
                f"To use one of these, pass --column {roles[0]}=NAME."
            )

    def by_role(self, kind: str | None) -> list[Placed]:
        """The rows, with their cells under the roles' names. `kind` is how they are graded, if known."""
        used = {role: names for role, names in self.of.items() if names}
        rows = [(place, _cells(place, record, used)) for place, record in self.records]
        for place, row in rows:
            with at_row(place):
                row |= self._plain_gold(row)
        if kind != "text":
            self._refuse_decimal_commas([(place, row) for place, row in rows if "is_correct" not in row])
        return rows

    def _plain_gold(self, row: Record) -> Record:
        """A list of one is its item, `answers` are a gold and its aliases, and {"A": ...} is a list."""
        cells, gold, choices = {}, row.get("gold"), row.get("choices")
        if isinstance(gold, datetime | time):
            raise SareError(
                f"the answer is a date or a time ({gold}), as Excel makes of 1/2. Save it as text."
            )
        if isinstance(gold, str) and gold.startswith(("['", '["')):
            gold = as_list(gold) or gold
        if isinstance(gold, dict) and "text" in gold:  # SQuAD's form
            gold = gold["text"]
        if isinstance(gold, list) and len(gold) <= 1:
            cells["gold"] = gold[0] if gold else None
        elif isinstance(gold, list) and column_name(self.of["gold"][0]).endswith("answers"):
            cells |= {"gold": gold[0], "aliases": row.get("aliases") or gold[1:]}
        if isinstance(choices, str) and re.match(r"""\{\s*["']A["']""", choices):
            choices = nested(choices)
        if isinstance(choices, dict) and "A" in choices:
            cells["choices"] = [choices[letter] for letter in sorted(choices) if choices[letter] is not None]
        return cells

    def _refuse_decimal_commas(self, rows: list[Placed]) -> None:
        """3,142 is a whole number in English, and a decimal where spreadsheets are saved with semicolons."""
        golds = [(place, row["gold"]) for place, row in rows if isinstance(row.get("gold"), str)]
        is_unclear = self.has_semicolons and not any(_DECIMAL_POINT.fullmatch(gold) for _, gold in golds)
        for place, gold in golds:
            if number := _ONE_COMMA.fullmatch(gold):
                whole, rest = number.groups()
                if len(rest) == 3 and (is_unclear or whole == "0"):
                    raise SareError(
                        f"{place}: the answer {gold!r} could be {whole}.{rest} or {int(whole + rest)}. "
                        "Write it with a decimal point, or with no comma."
                    )

    def report(self, label: str) -> None:
        """Log the roles' columns, and the text columns that have no role."""
        chosen = [f"{role}={'/'.join(names)}" for role, names in self.of.items() if names]
        left = [name for name in self.unused if _holds_text(self.sample(name))]
        unused = f" Text columns not used: {', '.join(left)}." if left else ""
        log.info("Columns of %s: %s.%s", label, ", ".join(chosen), unused)


def positions_to_letters(rows: list[Record]) -> None:
    """Where the `rows` give each gold as its option's position from 0, as MMLU does, make it the letter."""
    golds = [str(row.get("gold")) for row in rows]
    if "0" not in golds:  # then they may as well count from 1
        return
    options = [[str(each) for each in as_list(row.get("choices")) or []] for row in rows]
    pairs = list(zip(golds, options, strict=True))
    are_positions = all(gold in map(str, range(min(len(own), len(ascii_uppercase)))) for gold, own in pairs)
    if are_positions and not all(gold in own for gold, own in pairs):
        for row, gold in zip(rows, golds, strict=True):
            row["gold"] = ascii_uppercase[int(gold)]


def _holds_text(cells: list[Any]) -> bool:
    try:
        return any(characters(cell) for cell in cells)
    except UnicodeEncodeError:
        return True


def _cells(place: str, record: Record, columns: dict[str, list[str]]) -> Record:
    cells = {}
    for role, names in columns.items():
        filled = [name for name in names if name in record]
        for other in filled[1:]:
            if record[other] != record[filled[0]]:
                refuse_both(role, filled[0], other, f", and they differ at {place}")
        if filled:
            cells[role] = record[filled[0]]
    return cells


def refuse_both(role: str, one: str, other: str, because: str = "") -> NoReturn:
    """Refuse a table in which the columns `one` and `other` could each fill a `role`."""
    raise SareError(
        f"{one} and {other} could each be the {role}{because}. "
        f"Say which with --column {role}={one} or --column {role}={other}."
    )
