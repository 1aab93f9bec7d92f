"""Copy runs without the benchmarks' text or the pooled states, so that they can be published."""

from collections.abc import Sequence
from pathlib import Path

from sare_utils.errors import SareError
from sare_utils.rivals import recorded_scores
from sare_utils.settings import Analysis
from sare_utils.store import Run, RunFolder, write_json

_SHARED = ("traces", "steps", "study", "example")


def share(runs: Sequence[Run], folder: Path, analysis: Analysis) -> None:
    """What needs the pooled states is computed now, and goes along as out-of-fold scores."""
    for run in runs:
        source, copy = RunFolder(run.path), RunFolder(folder / run.path.parent.name / run.path.name)
        if copy.path.resolve() == source.path.resolve():
            raise SareError(f"{folder} holds the runs themselves. Share them to another folder.")
        for table in _SHARED:
            if (rows := run.extra(table)) is not None:
                copy.put(table, rows)
        if (scores := recorded_scores(run, runs, analysis)) is not None:
            copy.put("scores", scores)
        part = len(run.traces) / len(source.ids("traces"))
        seconds = {"seconds": round(run.manifest.get("seconds", 0) * part, 2), "unfinished": False}
        write_json(copy.path / "manifest.json", run.manifest | seconds)
