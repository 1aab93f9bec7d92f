"""One file, or one table in memory, as rows."""

import bz2
import gzip
import json
import lzma
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from sare_utils.errors import SareError
from sare_utils.inputs.cells import plain
from sare_utils.inputs.messages import is_conversation
from sare_utils.inputs.records import (
    MAX_BYTES,
    Placed,
    Record,
    Table,
    column_name,
    count_known,
    numbered,
    require_small,
)
from sare_utils.inputs.spreadsheets import read_delimited, read_workbook

_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON, _DELIMITED = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".txt")
FORMATS = (*_JSON, *_DELIMITED, ".parquet", ".arrow", ".xlsx")
_ARROW_BATCH_ROWS = 1000


def format_of(path: str | Path) -> str:
    """The suffix that gives a file's format, under any compression."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix


def read_file(path: Path, known: Collection[str], sheet: str = "") -> Table:
    """The rows of a file. The `known` column names tell where they start. `sheet` is a workbook's."""
    suffix = format_of(path)
    if suffix in _JSON:
        return Table(_json_rows(_read_text(path), known))
    if suffix in _DELIMITED:
        return read_delimited(_read_text(path), known)
    if suffix == ".xlsx":
        return read_workbook(path, known, sheet)
    if suffix == ".parquet":
        import pyarrow.parquet as pq

        return Table(arrow_rows(pq.ParquetFile(path).read()))
    if suffix == ".arrow":
        return Table(arrow_rows(pa.ipc.open_stream(pa.memory_map(str(path))).read_all()))
    if suffix == ".eval":
        raise SareError("it is an Inspect log, which is not read. Save its samples as a table.")
    raise SareError("save it as CSV, TSV, JSON, JSON Lines, Parquet or .xlsx.")


def frame_rows(frame: pd.DataFrame) -> Iterator[Placed]:
    """The rows of a DataFrame, as plain Python values."""
    if frame.columns.has_duplicates:
        raise SareError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]}.")
    columns = [plain(_values(frame[name])) for name in frame.columns]
    return numbered(dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True))


def _values(column: pd.Series) -> Any:
    if column.dtype.kind == "f":  # as objects, float32 values would gain digits
        return column.to_numpy(f"f{column.dtype.itemsize}", na_value=float("nan"))
    return column.to_numpy(object)


def arrow_rows(table: pa.Table) -> Iterator[Placed]:
    """The rows of an Arrow table. A `datasets.ClassLabel` comes as its name, and a float32 as it prints."""
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    for at, field in enumerate(table.schema):
        feature = features.get(field.name)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names = dict(enumerate(feature["names"]))
            table = table.set_column(at, field.name, pa.array(map(names.get, table[at].to_pylist())))
        elif field.type in (pa.float16(), pa.float32()):
            table = table.set_column(at, field.name, pa.array(plain(table[at].to_numpy()), pa.float64()))
    return numbered(row for batch in table.to_batches(_ARROW_BATCH_ROWS) for row in batch.to_pylist())


def _read_text(path: Path) -> str:
    with _COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as stream:
        text = stream.read(MAX_BYTES + 1)
    require_small(len(text))
    return text


def _json_rows(text: str, known: Collection[str]) -> Iterator[Placed]:
    """Arrays and objects, one after another.

    The JSON readers of pandas and `datasets` give a column one type, which turns 7 into 7.0 beside a gap
    and 2020-01-02 into a time, and they name no line.
    """
    at, line, decoder, start = 0, 1, json.JSONDecoder(), re.compile(r"\S")
    while found := start.search(text, at):
        line += text.count("\n", at, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise SareError(f"the JSON that starts on line {line} is broken ({error}).") from error
        is_whole_file = at == 0 and not start.search(text, end)
        if isinstance(value, list):
            yield from numbered(value, "item")
        elif is_whole_file and isinstance(value, dict) and (rows := _rows_inside(value, known)):
            yield from rows
        else:
            yield f"line {line}", value
        line, at = line + text.count("\n", found.start(), end), end


def _rows_inside(whole: Record, known: Collection[str]) -> Iterator[Placed] | None:
    """The rows of an object that holds a table, as `DataFrame.to_json` writes one. None if it is one row."""
    values = list(whole.values())
    if {"columns", "data"} <= whole.keys():
        return frame_rows(pd.DataFrame(whole["data"], columns=whole["columns"], dtype=object))
    if values and all(isinstance(value, dict) for value in values):
        if count_known(values[0], known) > count_known(whole, known):
            return ((f"item {key!r}", row) for key, row in whole.items())
        return frame_rows(pd.DataFrame(whole, dtype=object))
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        has_texts = any(value and not isinstance(value[0], dict) for value in values)
        if has_texts and count_known(whole, known) > 1 and not any(map(is_conversation, values)):
            return frame_rows(pd.DataFrame(whole, dtype=object))
    lists = {
        name: value
        for name, value in whole.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    # A list under a known name may be a cell of the one row, such as its `outputs`.
    tables = [
        rows
        for name, rows in lists.items()
        if count_known(rows[0], known) > (count_known(whole, known) if column_name(name) in known else 1)
    ]
    return numbered(tables[0], "item") if len(tables) == 1 else None
