"""A run's folder: its tables, the parts saved on the way, and its lock."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from sare_utils.columns import Row
from sare_utils.errors import InUse, SareError

# `pending` holds traces that are generated and not yet measured. `traces` is merged after the tables
# that it refers to, so that a reader never finds a trace without its steps.
TABLES = ("problems", "steps", "pooled", "tokens", "traces", "pending", "failed_attempts", "draws")
_ROW_GROUP_BYTES = 2**24


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to write, which becomes `file` whole or not at all."""
    draft = file.with_name(f".{file.name}.{uuid4().hex[:8]}.draft")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(file)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise SareError(f"Cannot write {file}: {cause}. What was saved before is kept.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_json(file: Path, value: object) -> None:
    with replacing(file) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _as_arrow(rows: pd.DataFrame) -> pa.Table:
    arrow = pa.Table.from_pandas(rows, preserve_index=False).replace_schema_metadata()
    # NaN means undefined, and must not turn into null, which means never measured.
    for name in rows.select_dtypes("floating").columns:
        arrow = arrow.set_column(rows.columns.get_loc(name), name, pa.array(rows[name].to_numpy()))
    return arrow


def _encodings(schema: pa.Schema) -> dict[str, list[str]]:
    """Floats seldom repeat, and compress by a third more as streams of bytes than through a dictionary."""
    floats, others = [], []
    for field in schema:
        is_list = pa.types.is_list(field.type)
        path = f"{field.name}.list.element" if is_list else field.name
        if (field.type.value_type if is_list else field.type) in (pa.float32(), pa.float64()):
            floats.append(path)
        else:
            others.append(path)
    return {"use_byte_stream_split": floats, "use_dictionary": others}


class RunFolder:
    """Work is appended as small parts, which `merge` folds into one Parquet file a table."""

    def __init__(self, path: Path) -> None:
        self.path, self.parts = path, path / "parts"

    def file(self, table: str) -> Path:
        return self.path / f"{table}.parquet"

    def table(self, table: str, columns: list[str] | None = None, ids: list[str] | None = None) -> pa.Table:
        try:
            with pq.ParquetFile(self.file(table)) as file:
                rows = file.read(columns)
        except (OSError, pa.ArrowInvalid) as error:
            raise SareError(f"Cannot read {self.file(table)}: {error}") from error
        return rows if ids is None else rows.filter(pc.is_in(rows["id"], pa.array(ids, rows["id"].type)))

    def rows(self, table: str, columns: list[str] | None = None) -> list[Row]:
        return self.table(table, columns).to_pylist() if self.file(table).exists() else []

    def ids(self, table: str) -> set[str]:
        return (
            set(self.table(table, ["id"])["id"].unique().to_pylist()) if self.file(table).exists() else set()
        )

    @property
    def is_unfinished(self) -> bool:
        return bool(self.ids("problems") - self.ids("traces"))

    def put(self, table: str, rows: pd.DataFrame | pa.Table) -> None:
        """Write a whole table, in place of any that was there."""
        arrow = rows if isinstance(rows, pa.Table) else _as_arrow(rows)
        with replacing(self.file(table)) as draft:
            pq.write_table(arrow, draft, compression="zstd", **_encodings(arrow.schema))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the lock, which the system frees if we are killed, and leave the tables merged."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout as error:
            raise InUse(f"Another process is writing {self.path}. Wait for it, or stop it.") from error
        try:
            self.merge()
            try:
                yield
            finally:
                self.merge()
        finally:
            lock.release()

    def append(self, tables: Mapping[str, list[Row] | pa.Table], kind: str = "part") -> None:
        """Save rows of several tables at once. Those of the kind "update" replace their traces' old rows."""
        if not any(map(len, tables.values())):
            return
        with self.new_part(kind) as part:
            for table, rows in tables.items():
                if len(rows):
                    arrow = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
                    with replacing(part.file(table)) as file:
                        pq.write_table(arrow, file, use_dictionary=False)

    @contextmanager
    def new_part(self, kind: str = "part") -> Iterator[RunFolder]:
        """A folder to write tables to. One rename makes them all count."""
        draft = self.parts / f"draft-{time.time_ns()}"
        yield RunFolder(draft)
        draft.rename(self.parts / draft.name.replace("draft", kind))

    def merge(self) -> None:
        """Safe to kill and to repeat: a trace's rows come from the first file that has them."""
        if not self.parts.exists():
            return
        for table in TABLES:
            updates = sorted(self.parts.glob(f"update-*/{table}.parquet"), reverse=True)
            parts = sorted(self.parts.glob(f"part-*/{table}.parquet"))
            if updates or parts:
                merged = [self.file(table)] if self.file(table).exists() else []
                self._merge_table(table, [*updates, *merged, *parts])
        if self.ids("pending") <= self.ids("traces"):
            self.file("pending").unlink(missing_ok=True)
        if {row["trace"] for row in self.rows("failed_attempts", ["trace"])} <= self.ids("traces"):
            self.file("failed_attempts").unlink(missing_ok=True)
        for leftover in self.path.glob(".*.draft"):
            leftover.unlink()
        shutil.rmtree(self.parts)

    def _merge_table(self, table: str, sources: list[Path]) -> None:
        schema = pa.unify_schemas(
            [pq.read_schema(source) for source in sources], promote_options="permissive"
        )
        seen: set[str] = set()
        held: list[pa.Table] = []
        with (
            replacing(self.file(table)) as draft,
            pq.ParquetWriter(draft, schema, compression="zstd", use_dictionary=["id", "token"]) as writer,
        ):
            for source in sources:
                added: set[str] = set()
                with pq.ParquetFile(source) as file:
                    for group in range(file.num_row_groups):
                        rows = pa.concat_tables(
                            [schema.empty_table(), file.read_row_group(group)], promote_options="permissive"
                        )
                        ids = rows["id"].to_pylist()
                        added.update(ids)
                        held.append(rows.filter(pa.array([each not in seen for each in ids], pa.bool_())))
                        if sum(piece.nbytes for piece in held) > _ROW_GROUP_BYTES:
                            writer.write_table(pa.concat_tables(held))
                            held = []
                seen |= added
            if held:
                writer.write_table(pa.concat_tables(held))
