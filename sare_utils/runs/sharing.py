"""Copy runs without the benchmarks' text or the pooled states, so that they can be published."""

from collections.abc import Sequence
from pathlib import Path

from sare_utils.analysis.options import Analysis
from sare_utils.analysis.roles import role_table
from sare_utils.beyond.first_error import labelled_steps, step_table
from sare_utils.beyond.rivals import learned_scores
from sare_utils.columns import ANATOMY_TABLES
from sare_utils.errors import SareError
from sare_utils.runs.identity import model_folder
from sare_utils.runs.model_source import shared_name
from sare_utils.runs.showcase import showcase_tables
from sare_utils.store.comparing import require_same_model
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.manifest import read_manifest
from sare_utils.store.run import Run, plain_name
from sare_utils.store.superseding import last_asked, note_asked

_SHARED = ("traces", "study", "example", "deep_thinking", "resampling", *ANATOMY_TABLES)
_ONLY_IN_FULL_RUNS = ("problems.parquet", "pooled.parquet", "pending.parquet", "parts", "shards")


def share(runs: Sequence[Run], folder: Path, analysis: Analysis, training: Sequence[Run] = ()) -> None:
    """What needs the questions or the pooled states is computed now, and goes along as out-of-fold scores.

    With `training` runs, the scores learn from those runs' other questions.
    """
    copies = [RunFolder(model_folder(folder, run.model) / run.path.name) for run in runs]
    for run, copy in zip(runs, copies, strict=True):
        _require_replaceable(copy, run)
        require_same_model(run, training)
    for run, copy, scores in zip(runs, copies, learned_scores(runs, analysis, training), strict=True):
        _begin(copy, run)
        copy.put("steps", run.steps)
        for table in _SHARED:
            if (rows := run.extra(table)) is not None:
                copy.put(table, rows)
        for table, rows in showcase_tables(run, training).items():
            copy.put(table, rows)
        if scores is not None:
            copy.put("scores", scores)
        note_asked(copy.path, at=last_asked(run.path).at)


def share_labelled_steps(run: Run, folder: Path, analysis: Analysis, training: Sequence[Run] = ()) -> None:
    """Others wrote these traces, so only numbers and labels go along: first wrong steps, or steps' roles."""
    copy, tables = RunFolder(folder / plain_name(run.label)), {}
    _require_replaceable(copy, run)
    require_same_model(run, training)
    if len(labelled_steps(run)):
        tables["labelled_steps"] = step_table(run, analysis, training)
    if len(roles := role_table(run)):
        tables["step_roles"] = roles
    if not tables:
        raise SareError(
            "There is nothing to share: no trace has steps, with first_error_step or step_roles. "
            f"The run is stored in {run.path}."
        )
    _begin(copy, run)
    for name, table in tables.items():
        copy.put(name, table)


def _begin(copy: RunFolder, run: Run) -> None:
    """The manifest comes first, so that a copy that was cut short is still known as ours."""
    part = len(run.traces) / len(RunFolder(run.path).ids("traces"))
    manifest = run.manifest | {
        "generation": run.manifest["generation"] | {"model": shared_name(run.model)},
        "seconds": round(run.manifest.get("seconds", 0) * part, 2),
        "unfinished": False,
    }
    write_json(copy.path / "manifest.json", manifest)


def _require_replaceable(copy: RunFolder, run: Run) -> None:
    if copy.path.exists() and any(copy.path.iterdir()) and (reason := _why_kept(copy, run)):
        raise SareError(
            f"Nothing was shared, since {copy.path} {reason}. Share to another folder, or move that one "
            f"away. The run is stored in {run.path}."
        )


def _why_kept(copy: RunFolder, run: Run) -> str | None:
    """Only a shared copy is replaced, and only if the run holds all that it does."""
    try:
        manifest = read_manifest(copy.path)
    except SareError:
        return "holds files that are not a shared copy"
    is_full = manifest.get("unfinished") or any((copy.path / name).exists() for name in _ONLY_IN_FULL_RUNS)
    if is_full or copy.path.resolve() == run.path.resolve():
        return "holds a full run"
    if manifest["generation"]["revision"] != run.checkpoint[1]:
        return "was measured with other weights"
    if not _responses(copy) <= _responses(RunFolder(run.path)):
        return "holds traces that this run lacks"
    return None


def _responses(folder: RunFolder) -> set[tuple[str, str]]:
    return {(row["id"], row["response"]) for row in folder.rows("traces", ["id", "response"])}
