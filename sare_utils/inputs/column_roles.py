"""Which of a file's columns holds what, whatever its owner called it."""

import ast
import json
from collections.abc import Mapping, Sequence
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs.files import Placed, column_name

# A role's names. Those after a semicolon have other meanings too, and count only if none before it is there.
Roles = Mapping[str, str]
PROBLEM_ROLES = {
    "question": "question problem; query instruction prompt input",
    "gold": "gold gold_answer ground_truth reference reference_answer correct_answer expected "
    "expected_answer; answer answer_key target",
    "kind": "kind",
    "choices": "choices options",
    "aliases": "aliases answer_aliases",
}
TRACE_ROLES = PROBLEM_ROLES | {
    "question": "question problem; query instruction input",
    "prompt": "prompt",
    "messages": "messages conversation",
    "response": "response completion output generation generated_text model_response model_output "
    "generated_solution; solution trace cot reasoning text",
    "thinking": "thinking reasoning_content",
    "id": "id; trace_id; uid; uuid; idx",
    "is_correct": "is_correct correct final_answer_correct",
    "steps": "steps",
    "first_error_step": "first_error_step first_error",
    "token_ids": "token_ids response_token_ids output_token_ids",
    "model": "model model_name; generator",
}


def known_names(roles: Roles, named: Mapping[str, Any] | None) -> set[str]:
    usual = " ".join(roles.values()).split()
    return {column_name(name) for name in [*usual, *(named or {}).values()]}


def by_role(
    records: list[Placed], roles: Roles, needed: Sequence[Sequence[str]], named: Mapping[str, Any] | None
) -> list[Placed]:
    """The records with their cells under the roles' names. One role of each group in `needed` must be there.

    `named` gives a role its column outright, or with an empty name leaves it without one.
    """
    found = {name for _, record in records for name in record}
    has = ", ".join(sorted(name[:30] for name in found)[:20])
    by_name = {column_name(role): role for role in roles}
    columns: dict[str, list[str]] = {}
    for role, column in (named or {}).items():
        if column_name(role) not in by_name:
            raise SareError(f"a column cannot be named for {role!r}. The roles are: {', '.join(roles)}.")
        if column and column_name(column) not in found:
            raise SareError(f"it has no filled column named {column}. It has: {has}.")
        columns[by_name[column_name(role)]] = [column_name(column)] if column else []
    free = found - {name for names in columns.values() for name in names}
    for role in roles.keys() - columns.keys():
        tiers = ([n for n in map(column_name, tier.split()) if n in free] for tier in roles[role].split(";"))
        columns[role] = next(filter(None, tiers), [])
    for group in needed:
        if not any(columns[role] for role in group):
            raise SareError(
                f"it needs a filled column named {' or '.join(group)}. It has: {has}. "
                f"To use one of these, pass --column {group[0]}=NAME."
            )
    used = {role: columns[role] for role in roles if columns[role]}
    return [(place, _cells(place, record, used)) for place, record in records]


def _cells(place: str, record: dict[str, Any], columns: dict[str, list[str]]) -> dict[str, Any]:
    cells = {}
    for role, names in columns.items():
        filled = [name for name in names if name in record]
        if others := [name for name in filled[1:] if record[name] != record[filled[0]]]:
            raise SareError(
                f"{filled[0]} and {others[0]} could each be the {role}, and they differ at {place}. "
                f"Say which with --column {role}=NAME."
            )
        if filled:
            cells[role] = record[filled[0]]
    return cells


def nested(cell: Any) -> Any:
    """A list or a mapping, which a spreadsheet's cell holds as JSON, or as pandas writes it."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except ValueError as error:
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, MemoryError):
            raise SareError(f"the list {cell[:40]!r} is not valid JSON ({error}).") from error
