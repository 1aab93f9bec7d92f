"""Whatever a user may give for a file: a folder, shards, a Hub dataset, a DataFrame or a `Dataset`."""

import glob
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
lazy import datasets

from sare_utils.errors import SareError
from sare_utils.inputs import hub
from sare_utils.inputs.cells import plain
from sare_utils.inputs.files import FORMATS, arrow_rows, format_of, frame_rows, read_file
from sare_utils.inputs.records import Placed, Table, digest, filled_cells, numbered, reading, require_small

log = logging.getLogger(__name__)
type Source = str | Path | pd.DataFrame | datasets.Dataset | datasets.DatasetDict


class _Address(NamedTuple):
    """`WHERE`, `WHERE:CONFIG`, `WHERE:CONFIG:SPLIT` or `WHERE::SPLIT`. A workbook's split is a sheet."""

    where: str
    config: str = ""
    split: str = ""
    first_rows: int | None = None  # from a closing [:1000]


def _address(source: str | Path) -> _Address:
    """A path may hold colons of its own, so the longest one that exists is taken."""
    text, first_rows = str(source), None
    if part := re.search(r"\[:(\d+)\]$", text):
        text, first_rows = text[: part.start()], int(part[1])
    readings = [text.rsplit(":", cuts) for cuts in range(3)]
    parts = next((parts for parts in readings if _paths(parts[0])), readings[-1])
    where, config, split = [*parts, "", ""][:3]
    return _Address(where, config, split, first_rows)


def is_named(source: Source) -> bool:
    """Whether `source` is a path or a Hub id, and not a table in memory."""
    return isinstance(source, str | Path)


def is_hub_id(source: Source) -> bool:
    """Whether `source` names a Hub dataset. What looks like a mistyped path is never sent to the Hub."""
    if not isinstance(source, str):
        return False
    where = _address(source).where
    is_path = Path(where).exists() or Path(where).parent.exists() or format_of(where) in FORMATS
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", where)) and not is_path


def exists(source: str | Path) -> bool:
    """Whether `source` is a file, a folder or a pattern that matches files, or could be on the Hub."""
    return is_hub_id(source) or bool(_paths(_address(source).where))


def label(source: Source) -> str:
    """What messages call `source`."""
    return str(source) if is_named(source) else f"the {type(source).__name__}"


def short_name(source: str | Path) -> str:
    """What a run calls `source`: a Hub id whole, or the last part of a path."""
    if is_hub_id(source):
        return str(source)
    where = _address(source).where
    path = Path(where).expanduser()
    return (path.resolve() if path.is_dir() else path).name + str(source).removeprefix(where)


def table_name(texts: Iterable[str]) -> str:
    """What a run calls a table in memory, which has only its `texts` to tell it from another."""
    return f"table-{digest(sorted(texts))[:8]}"


def anchored(source: str | Path) -> str:
    """`source`, in a form that means the same from any working folder."""
    return str(source) if is_hub_id(source) else str(Path(source).expanduser().absolute())


def open_table(source: Source, known: Collection[str]) -> Table:
    """The rows of `source` that are not empty, without their empty cells. Read them inside `reading`.

    The `known` column names, as `column_name` gives them, tell a header from a title above it.
    """
    if is_named(source) and not exists(source):
        raise SareError(f"There is no file {source}.")
    with reading(label(source)):
        table = _open_named(source, known) if is_named(source) else Table(_rows_in_memory(source))
    return table._replace(rows=_not_empty(table.rows))


def all_rows(source: Source, known: Collection[str] = ()) -> list[Placed]:
    """The rows of `open_table`, read at once."""
    table = open_table(source, known)
    with reading(label(source)):
        return list(table.rows)


def _not_empty(rows: Iterable[Placed]) -> Iterator[Placed]:
    has_rows = False
    for place, row in rows:
        if record := filled_cells(place, row):
            has_rows = True
            yield place, record
    if not has_rows:
        raise SareError("it has no rows.")


def _rows_in_memory(data: Any) -> Iterator[Placed]:
    if isinstance(data, pd.DataFrame):
        return frame_rows(data)
    if isinstance(data, list):
        return numbered(plain(data))
    if isinstance(data, datasets.DatasetDict):
        data = _one_split(data, "")
    if not isinstance(data, datasets.Dataset):
        raise SareError("give a file, a folder, a Hub dataset's id, a DataFrame or a datasets.Dataset.")
    return arrow_rows(as_arrow(data))


def as_arrow(dataset: datasets.Dataset) -> Any:
    """The rows of a `dataset` that `select` or `filter` left, in their order, with its features."""
    table = dataset.with_format("arrow")[:]
    return table.replace_schema_metadata(dataset.features.arrow_schema.metadata)


def _paths(where: str) -> list[Path]:
    path = Path(where).expanduser()
    if path.exists():
        return [path] if where else []
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)
    return sorted(Path(match) for match in matches if Path(match).is_file())


def _open_named(source: str | Path, known: Collection[str]) -> Table:
    where, config, split, first_rows = _address(source)
    if is_hub_id(source):
        advice = "Check the network and the name, which may be OWNER/NAME:CONFIG:SPLIT."
        (found,) = download(where, [config or None], split or None, advice)
        return _open_dataset(_one_split(found, split), first_rows)
    paths = _paths(where)
    if any((paths[0] / name).exists() for name in ("state.json", "dataset_dict.json")):
        return _open_dataset(_one_split(datasets.load_from_disk(str(paths[0])), split), first_rows)
    if paths[0].is_dir():
        table = _open_files(_data_files(paths[0], config, split), known)
    elif config or (split and format_of(paths[0]) != ".xlsx"):
        raise SareError("only a folder or a Hub dataset has configs and splits. A sheet is FILE::SHEET.")
    else:
        table = _open_files(paths, known, split)
    return table._replace(rows=islice(table.rows, first_rows))


def _open_dataset(dataset: datasets.Dataset, first_rows: int | None) -> Table:
    table = as_arrow(dataset).slice(0, first_rows)
    require_small(table.nbytes, "Give its first rows, as in NAME[:1000].")
    return Table(arrow_rows(table))


def _open_files(paths: list[Path], known: Collection[str], sheet: str = "") -> Table:
    require_small(sum(path.stat().st_size for path in paths))
    if len(paths) == 1:
        return read_file(paths[0], known, sheet)
    log.info("Reading %d files, from %s to %s.", len(paths), paths[0].name, paths[-1].name)
    tables = []
    for path in paths:
        with reading(path.name):
            tables.append(read_file(path, known, sheet))
    return Table(
        chain.from_iterable(map(_placed_in, paths, tables, strict=True)),
        is_spreadsheet=any(table.is_spreadsheet for table in tables),
        has_semicolons=any(table.has_semicolons for table in tables),
    )


def _placed_in(path: Path, table: Table) -> Iterator[Placed]:
    with reading(path.name):
        yield from ((f"{path.name}, {place}", row) for place, row in table.rows)


def _data_files(folder: Path, config: str, split: str) -> list[Path]:
    """`datasets` knows a folder's layouts. Its files are then read like any other, which names a bad row."""
    try:
        builder = datasets.load_dataset_builder(str(folder.resolve()), config or None)
    except RuntimeError as error:  # its answer to a loading script
        raise SareError(str(error)) from error
    paths = [Path(file) for file in _one_split(builder.config.data_files, split)]
    in_a_split = {Path(file) for files in builder.config.data_files.values() for file in files}
    beside = (
        path for path in paths[0].parent.iterdir() if format_of(path) in set(FORMATS) - {".json", ".txt"}
    )
    if left_out := sorted(path.name for path in beside if path not in in_a_split):
        log.warning(
            "Not read: %s. To choose the files, give a pattern such as DIR/*.jsonl.", ", ".join(left_out)
        )
    # Beside shards of another format, a .json file holds their metrics or settings.
    return [path for path in paths if format_of(path) != ".json"] or paths


def _one_split[T](splits: Mapping[str, T] | T, wanted: str) -> T:
    if not isinstance(splits, Mapping):
        return splits
    usual = list(splits) if len(splits) == 1 else ["test", "validation"]
    name = wanted or next((name for name in usual if name in splits), "")
    if name not in splits:
        raise SareError(f"choose one of its splits ({', '.join(map(str, splits))}), as in NAME::SPLIT.")
    if len(splits) > 1:
        log.info("Reading the split %s, of %s.", name, ", ".join(map(str, splits)))
    return splits[name]


def download(hub_id: str, configs: Sequence[str | None], split: str | None, advice: str) -> list[Any]:
    """The `split`, or all splits, of each of a Hub dataset's `configs`. `advice` ends any error."""
    was_offline, trouble = datasets.config.HF_HUB_OFFLINE, hub.dataset_trouble(hub_id)
    datasets.config.HF_HUB_OFFLINE = was_offline or bool(trouble)  # a cached copy will still do
    try:
        return [datasets.load_dataset(hub_id, config, split=split) for config in configs]
    except Exception as error:
        cause = trouble or error
        raise SareError(f"Cannot get {hub_id} from the Hugging Face Hub ({cause}). {advice}") from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
