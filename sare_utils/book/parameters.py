"""Read a notebook's parameters from its variables, whether or not it declares them."""

import ast
import difflib
from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from sare_utils.analysis import options
from sare_utils.errors import SareError
from sare_utils.runs.selection import FILES
from sare_utils.settings import Settings

SETTINGS = tuple(field.name for field in fields(Settings))
REQUEST = ("model", "datasets", *FILES, *SETTINGS)
NAMES = (*REQUEST, *options.PARAMETERS, "out", "stored")
_KINDS = {
    field.name: field.metadata.get("kind") for of in (Settings, options.Analysis) for field in fields(of)
}
_PATHS = ("model", "datasets", *FILES, "out", "stored")
_LAST_READ = "_sare_parameters"
_INJECTED = "# Parameters\n"  # how papermill's cell starts


def read_parameters(variables: MutableMapping[str, Any]) -> dict[str, Any]:
    """The parameters among a notebook's `variables` that are not None.

    A chapter may go on to use a name such as `model` or `steps` for something else. So on a second
    reading, a parameter changes only if it was last set by the present cell, or by one that only assigns.
    """
    history = variables.get("In", [])
    _reject_unknown(history)
    names = [name for name in NAMES if name in variables]
    if _LAST_READ in variables:
        names = [name for name in names if _was_set_as_parameter(name, variables[name], history)]
    given = variables.get(_LAST_READ, {}) | {name: variables[name] for name in names}
    variables[_LAST_READ] = given
    parameters = {name: _converted(name, value) for name, value in given.items() if value is not None}
    # A chapter's own cells read K and the like.
    variables.update({name: parameters[name] for name in names if name in parameters})
    return parameters


def _was_set_as_parameter(name: str, value: Any, history: list[str]) -> bool:
    if not isinstance(value, str | int | float | Path | list | tuple | dict | None):
        return False
    for age, cell in enumerate(reversed(history)):
        if name in _assigned(cell):
            statements = _parsed(cell).body
            return age == 0 or all(
                isinstance(each, ast.Assign | ast.Import | ast.ImportFrom) for each in statements
            )
    return True


def _converted(name: str, value: Any) -> Any:
    """papermill's -r gives every value as text, and its -p gives a number wherever it can."""
    kind = _KINDS.get(name)
    if name in _PATHS and isinstance(value, int | float):
        return str(value)
    if name == "layers" and isinstance(value, int):
        raise SareError(
            f'layers must be text such as "2:23", not {value}. '
            "In YAML it needs its quotes, since 2:23 is read as a number of seconds."
        )
    if isinstance(value, str) and kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    if isinstance(value, str) and kind is bool:
        return {"true": True, "false": False}.get(value.lower(), value)
    return value


def _reject_unknown(history: list[str]) -> None:
    """papermill only warns of a misspelt parameter. Its cell follows those that declare the chapter's own."""
    known = set(NAMES)
    for cell in history:
        if cell.startswith(_INJECTED):
            for name in sorted(_assigned(cell) - known):
                close = difflib.get_close_matches(name, known, 1)
                if close:
                    raise SareError(f"This notebook has no parameter {name}. Did you mean {close[0]}?")
                if cell is not history[1]:  # the first cell may be the user's own, under the same heading
                    raise SareError(
                        f"This notebook has no parameter {name}. It has {', '.join(sorted(known))}."
                    )
        known |= _assigned(cell)


def _assigned(cell: str) -> set[str]:
    names = (node for node in ast.walk(_parsed(cell)) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _parsed(cell: str) -> ast.Module:
    try:
        return ast.parse(cell)
    except SyntaxError:  # a cell that the user mistyped stays in the history
        return ast.parse("")
