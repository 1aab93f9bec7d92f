"""Which runs a chapter reads: those last asked for in its output folder, the recorded ones, or new ones."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sare_utils.inputs import hub, sources
from sare_utils.inputs.problems import BENCHMARKS
from sare_utils.locations import RECORDED
from sare_utils.runs.ensure import ensure_runs, score
from sare_utils.settings import DECODING, DEFAULT_DATASET, DEFAULT_MODEL, PAPER_N, SCORING
from sare_utils.store.folder import write_json
from sare_utils.store.run import Run, load_run, load_runs

Request = dict[str, Any]  # `model`, `datasets` or the `_FILES`, and any settings
_FILES = ("trace_file", "request_file", "gold_file")


def compute(asked: Request, out: Path) -> list[Run]:
    """The runs that a request names, made where they are missing."""
    settings = _without_blanks(asked)
    models = listed(settings.pop("model", DEFAULT_MODEL))
    datasets = listed(settings.pop("datasets", DEFAULT_DATASET))
    file, requests, golds = (settings.pop(name, None) for name in _FILES)
    if file is None:
        return ensure_runs(models, datasets, out, **settings)
    settings = {name: value for name, value in settings.items() if name in SCORING}
    return [score(file, model, out, requests=requests, golds=golds, **settings) for model in models]


def remember(asked: Request, runs: Sequence[Run], out: Path) -> None:
    """With full paths to files, since Jupyter starts in another folder than the command did."""
    asked = _without_blanks(asked)
    asked |= {name: sources.anchored(asked[name]) for name in _FILES if name in asked}
    if "datasets" in asked:
        asked["datasets"] = [_anchored(dataset) for dataset in listed(asked["datasets"])]
    if "model" in asked:
        asked["model"] = [hub.model_name(model) for model in listed(asked["model"])]
    paths = [run.path.relative_to(out) if run.path.is_relative_to(out) else run.path for run in runs]
    sizes = {path.as_posix(): len(run.traces) for path, run in zip(paths, runs, strict=True)}
    write_json(out / "latest.json", {"asked": asked, "runs": sizes})


def open_runs(given: Request, out: Path, leads: bool) -> list[Run]:
    """What is not `given` is as last asked, unless the chapter `leads`. No model loads if stored runs do."""
    last_asked: Request = {}
    if not leads and (out / "latest.json").exists():
        latest = json.loads((out / "latest.json").read_text(encoding="utf-8"))
        last_asked = _without_blanks(latest["asked"])
        sizes = {out / path: n for path, n in latest["runs"].items()}
        if all(path.exists() for path in sizes):
            last_runs = [load_run(path, n) for path, n in sizes.items()]
            if runs := _pick(last_runs, given):
                return runs
    if "datasets" in given:
        last_asked = {name: value for name, value in last_asked.items() if not name.endswith("_file")}
    asked = last_asked | given
    runs = _pick(load_runs([RECORDED]), asked) or compute(asked, out)
    if leads:
        remember(asked, runs, out)
    return runs


def _pick(runs: list[Run], asked: Request) -> list[Run]:
    """Those that the request names, if they are all there."""
    if "trace_file" in asked:
        return []
    cells = [(run.manifest["generation"]["model"], run.manifest["generation"]["dataset"]) for run in runs]
    models = {hub.model_name(model) for model in listed(asked.get("model", []))} or {m for m, _ in cells}
    datasets = {str(name).lower() for name in listed(asked.get("datasets", []))} or {d for _, d in cells}
    wanted = {(model, dataset) for model in models for dataset in datasets}
    chosen = [run for run, cell in zip(runs, cells, strict=True) if cell in wanted]
    if not wanted <= set(cells) or not all(_has_settings(run, asked) for run in chosen):
        return []
    return [load_run(run.path, asked["n"]) if asked.get("n") else run for run in chosen]


def _has_settings(run: Run, asked: Mapping[str, Any]) -> bool:
    made = run.manifest["generation"] | run.manifest["measurement"]
    deciding = [name for name in (*DECODING, "dtype", "steps", "kind", "columns") if name in asked]
    is_whole = made["dataset"] == "strategyqa" and run.is_recorded  # it has under 800
    study = run.extra("study") if asked.get("study") else None
    return (
        all(made.get(name) == asked[name] for name in deciding)
        and asked.get("n", 0) <= (PAPER_N if is_whole else len(run.traces))
        and asked.get("study", 0) <= (0 if study is None else study["id"].nunique())
    )


def _without_blanks(asked: Request) -> Request:
    return {name: value for name, value in asked.items() if value is not None}


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _anchored(dataset: str) -> str:
    name, _, file = str(dataset).partition("=")
    if name.lower() in (*BENCHMARKS, DEFAULT_DATASET):
        return f"{name}={sources.anchored(file)}" if file else name
    return sources.anchored(dataset)
