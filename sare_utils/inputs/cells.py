"""A cell as plain Python values, whichever library wrote it."""

import ast
import json
import re
from typing import Any

import numpy as np
import pandas as pd

from sare_utils.errors import SareError

_PRINTED_TOKEN = re.compile(
    r"""
      (?P<value>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[-+\w.]++(?!\())
    | (?P<ignored>\s++|,\s*+dtype=[^)]*+|[\w.]++)  # spaces, and what NumPy adds in array(..., dtype=object)
    | (?P<opening>[\[{(])
    | (?P<closing>[\]})])
    | (?P<separator>[,:])
    | (?P<unknown>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_SPACED_INTEGERS = re.compile(r"\[[0-9 \n]*\]")
_LITERALS = {"np.True_": "True", "np.False_": "False", "nan": "None"}


def plain(cell: Any) -> Any:
    """A DataFrame's `cell` without NumPy's and pandas' types. A float32 keeps the digits that it prints."""
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "iub":
        return cell.tolist()
    if isinstance(cell, list) and set(map(type, cell)) <= {int, str}:
        return cell
    if isinstance(cell, np.ndarray | list | tuple):
        return [plain(item) for item in cell]
    if isinstance(cell, dict):
        return {name: plain(item) for name, item in cell.items()}
    if isinstance(cell, np.floating):
        return float(str(cell))
    if isinstance(cell, np.generic):
        return cell.item()
    return None if cell is pd.NA or cell is pd.NaT else cell


def nested(cell: Any) -> Any:
    """The list or mapping that a text `cell` holds, as JSON or as Python or NumPy prints it."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    if _SPACED_INTEGERS.fullmatch(cell):  # token ids are most of a file's items, and need no parser
        return list(map(int, cell[1:-1].split()))
    try:
        return json.loads(cell)
    except ValueError as error:
        literal = _as_literal(cell)
        try:
            return ast.literal_eval(literal)
        except ValueError, SyntaxError, TypeError, MemoryError:
            raise SareError(f"the list {cell[:40]!r} is not valid JSON ({error}).") from error


def _as_literal(printed: str) -> str:
    """NumPy prints no commas, and Python would read ['a' 'b'] as ['ab']."""
    pieces, follows_value = [], False
    for token in _PRINTED_TOKEN.finditer(printed):
        kind, text = token.lastgroup, token[0]
        if kind == "unknown":
            return ""
        if text == "...":
            raise SareError(f"NumPy left items out of the list {printed[:40]!r}. Save the table as Parquet.")
        if kind != "ignored":
            if follows_value and kind in ("value", "opening"):
                pieces.append(",")
            pieces.append(_LITERALS.get(text, text))
            follows_value = kind in ("value", "closing")
    return "".join(pieces)


def as_list(cell: Any) -> list[Any] | None:
    """The list that a `cell` is or holds, or None. Text may open with a bracket and be no list."""
    try:
        value = nested(cell)
    except SareError:
        return None
    return value if isinstance(value, list) else None
