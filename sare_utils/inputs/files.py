"""A user's file as a list of records, however it was saved."""

import csv
import gzip
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sare_utils.errors import SareError

MAX_BYTES = 500 * 10**6
MAX_ROW_CHARACTERS = 10**6
_TITLE_ROWS = 30
Record = dict[str, Any]
Placed = tuple[str, Record]  # a record after its place in the file, such as "line 3"


@contextmanager
def reading(file: str | Path) -> Iterator[None]:
    """Any fault found in here is reported as this file's."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise SareError(f"Cannot read {file}: it is not UTF-8. Save it as UTF-8.") from error
    except (ValueError, OSError, EOFError, RecursionError, csv.Error) as error:
        raise SareError(f"Cannot read {file}: {error}") from error


@contextmanager
def at_row(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SareError(f"{place}: {error}") from error
    except (TypeError, LookupError, AttributeError) as error:
        raise SareError(f"{place}: a field is missing, or has another shape ({error!r}).") from error


def read_records(file: str | Path, known: Collection[str]) -> list[Placed]:
    """Each row that is not empty, without its empty cells. Text keeps its spaces.

    Column names come as `column_name` gives them. The `known` ones tell the header from a title above it.
    """
    path = Path(file).expanduser()
    if not path.is_file():
        raise SareError(f"There is no file {path}.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with reading(file):
        _require_small(path.stat().st_size)
        if suffix == ".parquet":
            rows = _read_parquet(path)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            rows = _read_json(_read_text(path), known)
        elif suffix in (".csv", ".tsv", ".txt"):
            rows = _read_delimited(_read_text(path), known)
        else:
            raise SareError("save it as CSV, TSV, JSON, JSON Lines or Parquet.")
        if records := [(place, record) for place, row in rows if (record := tidy(place, row))]:
            return records
        raise SareError("it has no rows.")


def column_name(name: object) -> str:
    """In lower case, with no spaces or marks."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def tidy(place: str, row: Any) -> Record:
    if not isinstance(row, dict):
        raise SareError(f"{place} is not an object with named fields.")
    record: Record = {}
    for key, value in row.items():
        is_empty = value is None or (isinstance(value, float) and value != value)
        if is_empty or (isinstance(value, str) and not value.strip()) or not (name := column_name(key)):
            continue
        if name in record:
            raise SareError(f"{place}: two columns are named {name}.")
        record[name] = value
    text = json.dumps(list(record.values()), ensure_ascii=False, default=str)
    if len(text) > MAX_ROW_CHARACTERS:
        raise SareError(f"{place} is over the limit of {MAX_ROW_CHARACTERS:,} characters a row.")
    if re.search("[\ud800-\udfff]", text):
        raise SareError(f"{place} holds half of a character (a lone surrogate). Remove it.")
    return record


def _require_small(size: int) -> None:
    if size > MAX_BYTES:
        raise SareError(f"it is over the limit of {MAX_BYTES // 10**6} MB.")


def _read_text(path: Path) -> str:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as stream:
        text = stream.read(MAX_BYTES + 1)
    _require_small(len(text))
    return text


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet as pq

    return ((f"row {n}", row) for n, row in enumerate(pq.read_table(path).to_pylist(), 1))


def _read_json(text: str, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """An array, an object that wraps one, or objects one after another."""
    at, line, decoder, start = 0, 1, json.JSONDecoder(), re.compile(r"\S")
    while found := start.search(text, at):
        line += text.count("\n", at, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise SareError(f"the JSON that starts on line {line} is broken ({error}).") from error
        if at == 0 and isinstance(value, dict) and not start.search(text, end):
            value = _unwrapped(value, known)
        if isinstance(value, list):
            yield from ((f"item {n}", row) for n, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line, at = line + text.count("\n", found.start(), end), end


def _unwrapped(whole: Record, known: Collection[str]) -> Any:
    lists = [
        value
        for name, value in whole.items()
        if column_name(name) not in known and isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    return lists[0] if len(lists) == 1 and _count_known(lists[0][0], known) > 1 else whole


def _count_known(names: Collection[str], known: Collection[str]) -> int:
    return sum(column_name(name) in known for name in names)


def _read_delimited(text: str, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # `tidy` has the limit, and names the row
    lines = io.StringIO(text).readlines()
    guesses = [
        (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []), separator, above)
        for above, line in enumerate(lines[:_TITLE_ROWS])
        for separator in ",;\t|"
    ]
    if not guesses:
        return
    header, separator, above = next(
        (guess for guess in guesses if _count_known(guess[0], known) > 1),
        max(guesses, key=lambda guess: (_count_known(guess[0], known), -guess[2], len(guess[0]))),
    )
    named = [column_name(cell) for cell in header if column_name(cell)]
    if twice := [name for name in named if named.count(name) > 1]:
        raise SareError(f"two columns are named {twice[0]}.")
    # A response's own leading space is a token, so spaces are padding only if the header is padded too.
    padded = f"{separator} " in lines[above]
    reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=padded, strict=True)
    place = f"line {above + 2}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise SareError(
                    f"{place} has more cells than the header. Quote a cell that holds {separator!r}."
                )
            if cells != header:
                yield place, dict(zip(header, cells, strict=False))
            place = f"line {above + reader.line_num + 2}"
    except csv.Error as error:
        raise SareError(f"{place} has a stray or unclosed quote ({error}).") from error
