"""A user's file as a list of records, however it was saved."""

import csv
import gzip
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sare_utils.errors import SareError

MAX_BYTES = 500 * 10**6
_TITLE_ROWS = 30
Record = dict[str, Any]


def read_records(file: str | Path, needed: Sequence[Sequence[str]]) -> list[tuple[str, Record]]:
    """Each row that is not empty, after its place in the file ("line 3").

    Column names come in lower case with no spaces or marks. `needed` has, for each column that the
    file must hold, the names it may go by. They tell the header from a title above it.
    """
    path = Path(file).expanduser()
    if not path.is_file():
        raise SareError(f"There is no file {path}.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            rows = _read_parquet(path)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            rows = _read_json(_read_text(path))
        elif suffix in (".csv", ".tsv", ".txt"):
            rows = _read_delimited(_read_text(path), needed)
        else:
            raise SareError("save it as CSV, TSV, JSON, JSON Lines or Parquet.")
        records = [(place, _tidy(place, row)) for place, row in rows]
        records = [(place, record) for place, record in records if record]
        if not records:
            raise SareError("it has no rows.")
        _require_columns({name for _, record in records for name in record}, needed)
    except UnicodeError as error:
        raise SareError(f"Cannot read {path}: it is not UTF-8. Save it as UTF-8.") from error
    except (ValueError, OSError, EOFError, csv.Error) as error:
        raise SareError(f"Cannot read {path}: {error}") from error
    return records


def column_name(name: object) -> str:
    return re.sub(r"[\W_]+", "", str(name).casefold())


def _require_small(size: int) -> None:
    if size > MAX_BYTES:
        raise SareError(f"it is over the limit of {MAX_BYTES // 10**6} MB.")


def _read_text(path: Path) -> str:
    _require_small(path.stat().st_size)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as stream:
        text = stream.read(MAX_BYTES + 1)
    _require_small(len(text))
    return text


def _read_parquet(path: Path) -> list[tuple[str, Any]]:
    import pyarrow.parquet as pq

    _require_small(path.stat().st_size)
    return [(f"row {n}", row) for n, row in enumerate(pq.read_table(path).to_pylist(), 1)]


def _read_json(text: str) -> list[tuple[str, Any]]:
    """One array, or objects one after another."""
    rows, at, line, decoder, start = [], 0, 1, json.JSONDecoder(), re.compile(r"\S")
    while found := start.search(text, at):
        value, end = decoder.raw_decode(text, found.start())
        line += text.count("\n", at, found.start())
        if isinstance(value, list):
            rows += [(f"item {n}", row) for n, row in enumerate(value, 1)]
        else:
            rows.append((f"line {line}", value))
        line, at = line + text.count("\n", found.start(), end), end
    return rows


def _read_delimited(text: str, needed: Sequence[Sequence[str]]) -> list[tuple[str, Any]]:
    lines = io.StringIO(text).readlines()
    widest: list[str] = []
    for above, line in enumerate(lines[:_TITLE_ROWS]):
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if all({column_name(cell) for cell in header} & set(names) for names in needed):
                return _rows_under(header, lines[above + 1 :], separator, above + 1)
            widest = max(widest, header, key=len) if above == 0 else widest
    _require_columns({column_name(cell) for cell in widest}, needed)
    return []


def _rows_under(header: list[str], lines: list[str], separator: str, above: int) -> list[tuple[str, Any]]:
    named = [column_name(cell) for cell in header if column_name(cell)]
    if twice := [name for name in named if named.count(name) > 1]:
        raise SareError(f"two columns are named {twice[0]}.")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows, place = [], f"line {above + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise SareError(
                    f"{place} has more cells than the header. Quote a cell that holds {separator!r}."
                )
            if cells != header:
                rows.append((place, dict(zip(header, cells, strict=False))))
            place = f"line {above + reader.line_num + 1}"
    except csv.Error as error:
        raise SareError(f"{place} has a stray or unclosed quote, or a huge cell ({error}).") from error
    return rows


def _tidy(place: str, row: Any) -> Record:
    if not isinstance(row, dict):
        raise SareError(f"{place} is not an object with named fields.")
    cells = {
        column_name(key): value.strip() if isinstance(value, str) else value for key, value in row.items()
    }
    return {name: value for name, value in cells.items() if name and value is not None and value != ""}


def _require_columns(found: set[str], needed: Sequence[Sequence[str]]) -> None:
    for names in needed:
        if not found & set(names):
            has = ", ".join(sorted(name[:30] for name in found)[:12]) or "nothing"
            raise SareError(f"it needs a filled column named {' or '.join(names)}. It has: {has}.")
