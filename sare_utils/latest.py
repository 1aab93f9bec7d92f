"""What was last asked for in an output folder, so that later chapters read the same runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sare_utils import hub
from sare_utils.pipeline import ensure_runs
from sare_utils.problems import BENCHMARKS
from sare_utils.settings import DEFAULT_DATASET
from sare_utils.store import Run, write_json


def run_and_remember(models: Sequence[str], datasets: Sequence[str], out: Path, **settings: Any) -> list[Run]:
    runs = ensure_runs(models, datasets, out, **settings)
    asked = {"model": [hub.model_name(model) for model in models], "datasets": list(map(_anchored, datasets))}
    stored = {run.path.relative_to(out).as_posix(): len(run.traces) for run in runs}
    write_json(out / "latest.json", {"asked": asked | settings, "runs": stored})
    return runs


def recall(out: Path) -> tuple[dict[str, Any], dict[Path, int]]:
    """The last request, and its runs' folders with their sizes. Both are empty if there was none."""
    if not (out / "latest.json").exists():
        return {}, {}
    latest = json.loads((out / "latest.json").read_text(encoding="utf-8"))
    return latest["asked"], {out / path: n for path, n in latest["runs"].items()}


def _anchored(dataset: str) -> str:
    """With its file's full path, since Jupyter starts in another folder than the command did."""
    name, _, file = dataset.partition("=")
    if name.lower() in (*BENCHMARKS, DEFAULT_DATASET):
        return f"{name}={Path(file).expanduser().resolve()}" if file else name
    return str(Path(dataset).expanduser().absolute())
