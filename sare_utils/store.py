"""A run's folder: its manifest, its tables, the parts saved on the way, and its lock."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from sare_utils.columns import STEP_COLUMNS, Row
from sare_utils.errors import InUse, SareError
from sare_utils.locations import RECORDED
from sare_utils.problems import BENCHMARKS, in_seeded_order

FORMAT = 1
# `pending` holds traces that are generated and not yet measured. `traces` is merged after the tables
# that it refers to, so that a reader never finds a trace without its steps.
TABLES = ("problems", "steps", "pooled", "traces", "pending", "draws")
_ROW_GROUP_BYTES = 2**24


def plain_name(name: str) -> str:
    """A name that is only text, in a path, a page, a plot or a spreadsheet."""
    return re.sub(r"(?:[^\w.]|_)+", "-", name).strip("-.")[:80] or "unnamed"


@dataclass
class Run:
    """One model's measured traces on one dataset."""

    path: Path
    manifest: dict[str, Any]
    traces: pd.DataFrame
    steps: pd.DataFrame
    label: str

    def __repr__(self) -> str:
        return f"Run({self.label}: {len(self.traces)} traces, {len(self.steps)} steps)"

    @property
    def model(self) -> str:
        """The model's short name, as plain text."""
        return self.label.partition(" on ")[0]

    @property
    def dataset(self) -> str:
        return self.label.partition(" on ")[2]

    @property
    def is_recorded(self) -> bool:
        return self.path.is_relative_to(RECORDED)

    @property
    def measured_by(self) -> tuple[str, str, str]:
        """The model's full name, its revision, and the step mode."""
        made = self.manifest["generation"]
        return made["model"], made["revision"], self.manifest["measurement"]["steps"]

    @property
    def authorship(self) -> str:
        """What a reader must know if the measuring model did not write the traces, or else nothing."""
        if not is_scored(self.manifest):
            return ""
        writers = {plain_name(Path(name).name) for name in self.traces["written_by"].unique() if name}
        others = sorted(name for name in writers if name.casefold() != self.model.casefold())
        meaning = f"the measurements show how {self.model} reads that text, and not how it was written."
        if others:
            listed = ", ".join(others[:3]) + (f" and {len(others) - 3} more" if others[3:] else "")
            return f"The scoring model is not the one that wrote these traces ({listed}): {meaning}"
        return "" if writers else f"The file does not say who wrote it. If another model did, {meaning}"

    def extra(self, table: str) -> pd.DataFrame | None:
        """This run's rows of a table that not every run has, such as `study`."""
        folder = RunFolder(self.path)
        if not folder.file(table).exists():
            return None
        rows = folder.table(table).to_pandas()
        return rows[rows["id"].isin(self.traces["id"])].reset_index(drop=True) if "id" in rows else rows

    @property
    def pooled(self) -> pd.DataFrame:
        if not (self.path / "pooled.parquet").exists():
            raise SareError(f"{self.path} has no pooled states. ensure_run() restores them from the dataset.")
        return self.extra("pooled")


def is_scored(manifest: Mapping[str, Any]) -> bool:
    """Whether the traces came from a file, and not from the run's model."""
    return "traces_digest" in manifest["generation"]


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / "manifest.json").read_text(encoding="utf-8"))
        version = manifest["format"]
        if version == FORMAT:
            given = {*manifest["generation"], *manifest["measurement"]}
            if lacking := {"model", "revision", "dtype", "dataset", "seed", "steps"} - given:
                raise ValueError(f"it lacks {', '.join(sorted(lacking))}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SareError(f"{path} is not a stored run: cannot read its manifest.json ({error}).") from error
    if version != FORMAT:
        raise SareError(f"{path} has format {version}, and this version reads {FORMAT}. Upgrade sare-utils.")
    return manifest


def load_run(path: str | Path, n: int | None = None) -> Run:
    """A stored run's first `n` traces, or all. No model is loaded, and nothing is computed."""
    folder = RunFolder(Path(path))
    manifest = read_manifest(folder.path)
    seed = manifest["generation"]["seed"]
    unfinished = SareError(f"The run in {path} is unfinished. Run the command that began it again.")
    if not folder.file("traces").exists():
        raise unfinished
    traces = folder.table("traces").to_pandas()
    if is_scored(manifest):  # a fair sample, in the file's order
        traces = in_seeded_order(traces.sort_values("row"), seed).iloc[:n]
        traces = traces.sort_values("row", ignore_index=True)
    else:
        traces = in_seeded_order(traces, seed).iloc[:n]
    if folder.file("problems").exists():
        problems = folder.table("problems").to_pandas()
        if manifest.get("unfinished") and not is_scored(manifest):
            # Short traces finish first, so an interrupted run is a fair sample only up to its first gap.
            asked = in_seeded_order(problems.assign(problem_id=problems["id"].str.rpartition("-")[0]), seed)
            problems = problems[problems["id"].isin(asked["id"][asked["id"].isin(traces["id"]).cummin()])]
        traces = traces.merge(problems, on="id")
    if traces.empty:
        raise unfinished
    steps = pd.DataFrame(columns=STEP_COLUMNS, dtype=float).astype({"id": traces["id"].dtype})
    if traces["n_steps"].any():
        steps = traces[["id"]].merge(folder.table("steps").to_pandas(), on="id")
    model, dataset = manifest["generation"]["model"], manifest["generation"]["dataset"]
    titles = {name: benchmark.title for name, benchmark in BENCHMARKS.items()} | {
        "builtin": "built-in problems"
    }
    label = f"{plain_name(Path(model).name)} on {titles.get(dataset) or plain_name(dataset)}"
    return Run(folder.path, manifest, traces, steps, label)


def find_runs(folders: Sequence[str | Path]) -> list[Path]:
    """Every run at or under these folders."""
    found = []
    for folder in folders:
        tables = sorted(Path(folder).resolve().rglob("traces.parquet"))
        runs = [file.parent for file in tables if file.parent.parent.name not in ("parts", "shards")]
        if not runs:
            raise SareError(f"There is no finished run under {folder}. Make one with `sare run`.")
        found += runs
    return list(dict.fromkeys(found))


def load_runs(folders: Sequence[str | Path]) -> list[Run]:
    """Every run under these folders, a model after another, with its datasets in the paper's order."""
    runs = [load_run(path) for path in find_runs(folders)]
    models, datasets = [run.model for run in runs], [*(b.title for b in BENCHMARKS.values())]
    datasets += [run.dataset for run in runs]
    return sorted(runs, key=lambda run: (models.index(run.model), datasets.index(run.dataset)))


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


class RunFolder:
    """Work is appended as small parts, which `merge` folds into one Parquet file a table."""

    def __init__(self, path: Path) -> None:
        self.path, self.parts = path, path / "parts"

    def file(self, table: str) -> Path:
        return self.path / f"{table}.parquet"

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        try:
            with pq.ParquetFile(self.file(table)) as file:
                return file.read(columns)
        except (OSError, pa.ArrowInvalid) as error:
            raise SareError(f"Cannot read {self.file(table)}: {error}") from error

    def rows(self, table: str, columns: list[str] | None = None) -> list[Row]:
        return self.table(table, columns).to_pylist() if self.file(table).exists() else []

    def ids(self, table: str) -> set[str]:
        return {row["id"] for row in self.rows(table, ["id"])}

    @property
    def is_unfinished(self) -> bool:
        return bool(self.ids("problems") - self.ids("traces"))

    def put(self, table: str, rows: pd.DataFrame) -> None:
        """Write a whole table, in place of any that was there."""
        with replacing(self.file(table)) as draft:
            arrow = pa.Table.from_pandas(rows, preserve_index=False).replace_schema_metadata()
            pq.write_table(arrow, draft, compression="zstd")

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

    def append(self, tables: Mapping[str, list[Row]]) -> None:
        """Save rows of several tables at once."""
        if not any(tables.values()):
            return
        with self.new_part() as part:
            for table, rows in tables.items():
                if rows:
                    with replacing(part.file(table)) as file:
                        pq.write_table(pa.Table.from_pylist(rows), file, use_dictionary=False)

    @contextmanager
    def new_part(self) -> Iterator["RunFolder"]:
        """A folder to write tables to. One rename makes them all count."""
        draft = self.parts / f"draft-{time.time_ns()}"
        yield RunFolder(draft)
        draft.rename(self.parts / draft.name.replace("draft", "part"))

    def merge(self) -> None:
        """Safe to kill and to repeat: a trace's rows come from the first file that has them."""
        if not self.parts.exists():
            return
        for table in TABLES:
            if parts := sorted(self.parts.glob(f"part-*/{table}.parquet")):
                self._merge_table(table, [self.file(table)] * self.file(table).exists() + parts)
        if self.ids("pending") <= self.ids("traces"):
            self.file("pending").unlink(missing_ok=True)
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
            pq.ParquetWriter(draft, schema, compression="zstd") as writer,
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
