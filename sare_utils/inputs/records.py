"""The rows of a user's data, each with its place, and errors that name both."""

import csv
import hashlib
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from sare_utils.errors import SareError

MAX_BYTES = 500 * 10**6
MAX_ROW_CHARACTERS = 10**6
Record = dict[str, Any]
Placed = tuple[str, Record]  # a record after its place in the file, such as "line 3"


class Table(NamedTuple):
    """Rows that are read as they are asked for, and what their format says about their cells."""

    rows: Iterable[Placed]
    is_spreadsheet: bool = False  # so a list is written as text
    has_semicolons: bool = False  # so a comma may be a decimal point


@contextmanager
def reading(label: object) -> Iterator[None]:
    """Any fault found in here is reported as a fault of the file that `label` names."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise SareError(f"Cannot read {label}: it is not UTF-8. Save it as UTF-8.") from error
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise SareError(f"Cannot read {label}: it is damaged or cut short ({error}).") from error
    except (ValueError, OSError, RecursionError, csv.Error) as error:
        raise SareError(f"Cannot read {label}: {error}") from error


@contextmanager
def at_row(place: str) -> Iterator[None]:
    """Any fault found in here is reported as a fault of the row at `place`."""
    try:
        yield
    except ValueError as error:
        raise SareError(f"{place}: {error}") from error
    except (TypeError, LookupError, AttributeError) as error:
        raise SareError(f"{place}: a field is missing, or has another shape ({error!r}).") from error


@lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    """`name` as names are compared: in lower case, with no spaces or marks."""
    return re.sub(r"[\W_]+", "", name.casefold())


def count_known(names: Iterable[object], known: Collection[str]) -> int:
    """How many of `names` are among the `known` results of `column_name`."""
    return sum(column_name(str(name)) in known for name in names)


def numbered(rows: Iterable[Any], unit: str = "row") -> Iterator[Placed]:
    """The `rows`, each after its place: `unit` and a count from 1."""
    return ((f"{unit} {number}", row) for number, row in enumerate(rows, 1))


def filled_cells(place: str, row: Any) -> Record:
    """The `row` without its empty and nameless cells. Text keeps its spaces."""
    if not isinstance(row, dict):
        raise SareError(f"{place} is not an object with named fields.")
    return {str(name): cell for name, cell in row.items() if not _is_empty(cell) and column_name(str(name))}


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and cell != cell)


def require_small(size: int, advice: str = "Split it.") -> None:
    """Refuse a source whose `size` is over `MAX_BYTES`, with some `advice`."""
    if size > MAX_BYTES:
        raise SareError(f"it is over the limit of {MAX_BYTES // 10**6} MB. {advice}")


def require_readable(place: str, used: Record) -> None:
    """Refuse a row whose `used` cells are too long, or hold text that no tokenizer takes."""
    try:
        length = characters(used)
    except UnicodeEncodeError as error:
        raise SareError(f"{place} holds half of a character (a lone surrogate). Remove it.") from error
    if length > MAX_ROW_CHARACTERS:
        raise SareError(f"{place} is over the limit of {MAX_ROW_CHARACTERS:,} characters a row.")


def characters(cell: Any) -> int:
    """The length of all the text in a `cell`. A lone surrogate raises a UnicodeEncodeError."""
    if isinstance(cell, str):
        if not cell.isascii():
            cell.encode()
        return len(cell)
    if isinstance(cell, dict):
        return sum(map(characters, cell.values()))
    if isinstance(cell, list) and cell and not isinstance(cell[0], int | float):
        return sum(map(characters, cell))
    return 0


def row_id(cell: Any) -> str:
    """An id as text. A table with a gap in its ids holds 7 as 7.0."""
    return str(int(cell) if isinstance(cell, float) and cell % 1 == 0 else cell).strip()


def digest(value: object) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
