"""CSV and Excel files, whose header may stand below a title."""

import csv
import io
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs.records import MAX_BYTES, Placed, Table, column_name, count_known, require_small

_TITLE_ROWS = 30
_EXCEL_CELL_CHARACTERS = 32_767
_Cells = Sequence[Any]


def read_delimited(text: str, known: Collection[str]) -> Table:
    """The rows of a CSV or TSV `text`. The `known` column names tell its header, and so its separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # a row's limit is checked with its place
    lines = io.StringIO(text)
    top = list(islice(lines, _TITLE_ROWS)) or [""]
    ways = [(above, separator) for above in range(len(top)) for separator in ",;\t|"]
    headers = [next(csv.reader([top[at]], delimiter=mark, skipinitialspace=True), []) for at, mark in ways]
    best = _likeliest_header(headers, [above for above, _ in ways], known)
    above, separator = ways[best]
    # A response's own leading space is a token, so spaces are padding only if the header is padded too.
    padded = f"{separator} " in top[above]
    # pandas would let a stray quote swallow the rows after it, and does not count lines.
    reader = csv.reader(
        chain(top[above + 1 :], lines), delimiter=separator, skipinitialspace=padded, strict=True
    )

    def placed_cells() -> Iterator[tuple[str, _Cells]]:
        place = f"line {above + 2}"
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(headers[best]) :]):
                    raise SareError(
                        f"{place} has more cells than the header. Quote a cell that holds {separator!r}."
                    )
                yield place, cells
                place = f"line {above + reader.line_num + 2}"
        except csv.Error as error:
            raise SareError(f"{place} has a stray or unclosed quote ({error}).") from error

    rows = _under_header(headers[best], placed_cells())
    return Table(rows, is_spreadsheet=True, has_semicolons=separator == ";")


def read_workbook(path: Path, known: Collection[str], sheet: str = "") -> Table:
    """The rows of the `sheet` of an Excel file, or of the one sheet whose header has `known` names."""
    tables = {}
    for name, grid in _grids(path).items():
        above = _likeliest_header(grid[:_TITLE_ROWS], range(_TITLE_ROWS), known)
        tables[name] = count_known(grid[above], known), above, grid
    most = min(2, max((count for count, _, _ in tables.values()), default=0))
    names = [sheet] if sheet else [name for name, (count, _, _) in tables.items() if count >= most]
    if len(names) != 1 or names[0] not in tables:
        raise SareError(f"name one of its filled sheets ({', '.join(tables)}) as {path.name}::SHEET.")
    _, above, grid = tables[names[0]]
    below = ((f"row {number}", cells) for number, cells in enumerate(grid[above + 1 :], above + 2))
    return Table(_under_header(grid[above], below), is_spreadsheet=True)


def _grids(path: Path) -> dict[str, list[_Cells]]:
    import openpyxl  # pandas hides a cell's format, and so reads 25% as 0.25

    with zipfile.ZipFile(path) as archive:
        require_small(sum(part.file_size for part in archive.infolist()))
    grids: dict[str, list[_Cells]] = {}
    with path.open("rb") as stream:
        try:
            for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some writers state them wrongly
                grids[sheet.title] = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
        except (KeyError, SyntaxError) as error:
            raise SareError(f"it is not an Excel workbook, or is damaged ({error}).") from error
    return {name: grid for name, grid in grids.items() if any(any(row) for row in grid)}


def _shown(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        if len(value) == _EXCEL_CELL_CHARACTERS:
            raise SareError(
                f"cell {cell.coordinate} was cut off at Excel's limit of {_EXCEL_CELL_CHARACTERS:,} "
                "characters. Save the table as JSON Lines or Parquet."
            )
        return unescape(value)
    if isinstance(value, int | float) and "%" in cell.number_format:
        return f"{100 * value:.12g}%"
    return "" if value is None else value


def _likeliest_header(rows: Sequence[_Cells], lines_above: Sequence[int], known: Collection[str]) -> int:
    """The first row with two known names. A title may hold one."""
    counts = [count_known(row, known) for row in rows]
    if max(counts) > 1:
        return next(at for at, count in enumerate(counts) if count > 1)
    return max(range(len(rows)), key=lambda at: (counts[at], -lines_above[at], len(rows[at])))


def _under_header(header: _Cells, rows: Iterable[tuple[str, _Cells]]) -> Iterator[Placed]:
    names = [name for cell in header if (name := column_name(str(cell)))]
    if twice := [name for name in names if names.count(name) > 1]:
        raise SareError(f"two columns are named {twice[0]}.")
    for place, cells in rows:
        if cells != header:  # files that were joined repeat it
            yield place, dict(zip(header, cells, strict=False))
