"""Which runs a chapter reads: those last asked for in its output folder, the recorded ones, or new ones."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sare_utils.columns import ANATOMY_TABLES
from sare_utils.errors import SareError
from sare_utils.inputs import hub, sources
from sare_utils.inputs.problems import BENCHMARKS
from sare_utils.locations import RECORDED
from sare_utils.runs.ensure import ensure_runs, score
from sare_utils.settings import DECODING, DEFAULT_DATASET, DEFAULT_MODEL, PAPER_N, SCORING
from sare_utils.store.folder import write_json
from sare_utils.store.manifest import is_scored
from sare_utils.store.run import Run, load_run, load_runs

Request = dict[str, Any]  # `model`, `datasets` or the `FILES`, and any settings
FILES = ("trace_file", "request_file", "gold_file")
_SOURCES = ("datasets", *FILES)
# The settings that leave a run's traces and steps as they are.
_INCIDENTAL = ("device", "batch_size", "jobs", "slurm", "allow_truncation")


class Selection(NamedTuple):
    runs: list[Run]
    note: str = ""  # why they are not the runs that a reader would expect


def compute(asked: Request, out: Path) -> list[Run]:
    """The runs that a request names, made where they are missing."""
    settings = _without_blanks(asked)
    models = listed(settings.pop("model", DEFAULT_MODEL))
    datasets = listed(settings.pop("datasets", DEFAULT_DATASET))
    file, requests, golds = (settings.pop(name, None) for name in FILES)
    if file is None:
        return ensure_runs(models, datasets, out, **settings)
    settings = {name: value for name, value in settings.items() if name in SCORING}
    return [score(file, model, out, requests=requests, golds=golds, **settings) for model in models]


def remember(asked: Request, runs: Sequence[Run], out: Path) -> None:
    """With full paths to files, since Jupyter starts in another folder than the command did."""
    asked = _without_blanks(asked)
    named = [each for name in ("model", *_SOURCES) for each in listed(asked.get(name, []))]
    if not all(isinstance(source, str | Path) for source in named):
        asked = {}  # a table or a model in memory cannot be asked for again
    asked |= {name: sources.anchored(asked[name]) for name in FILES if name in asked}
    if "datasets" in asked:
        asked["datasets"] = [_anchored_dataset(dataset) for dataset in listed(asked["datasets"])]
    if "model" in asked:
        asked["model"] = [hub.model_name(model) for model in listed(asked["model"])]
    paths = [run.path.relative_to(out) if run.path.is_relative_to(out) else run.path for run in runs]
    extents = {path.as_posix(): extent(run) for path, run in zip(paths, runs, strict=True)}
    write_json(_latest_file(out), {"asked": asked, "runs": extents})


def extent(run: Run) -> list[int]:
    """The `n` and `samples` with which `load_run` gives this run again. Its folder may hold more."""
    if is_scored(run.manifest):
        return [len(run.traces)]
    return [int(run.traces["problem_id"].nunique()), int(run.traces["sample"].max()) + 1]


def thinks(run: Run) -> bool:
    """Whether a `run`'s model was asked to think before it answered, which the paper's are not."""
    return run.manifest["generation"].get("prompt") == "thinking"


def open_runs(given: Request, out: Path, leads: bool) -> Selection:
    """The runs for a chapter whose own parameters are `given`. What they leave open is as last asked.

    A chapter that `leads` starts afresh if it is given anything, and is remembered in its turn.
    """
    is_request = any(name not in _INCIDENTAL for name in given)
    last_asked, last_runs, note = ({}, [], "") if leads and is_request else _last_selection(out)
    if not is_request:
        return Selection(last_runs or load_runs([RECORDED]), note)
    if runs := _pick(last_runs, given):
        return Selection(runs, note)
    if "datasets" in given or "trace_file" in given:
        last_asked = {name: value for name, value in last_asked.items() if name not in _SOURCES}
    asked = last_asked | given
    recorded = load_runs([RECORDED])
    if not (runs := _pick(recorded, asked)):
        _require_model(asked, recorded)
        runs, note = compute(asked, out), ""
    if leads:
        remember(asked, runs, out)
    return Selection(runs, note)


def stored_runs(stored: Any, given: Request) -> list[Run]:
    """The runs in the folders `stored`, of which `given` may pick some. Nothing is computed.

    An entry may also be a list of one run's folder and its `extent`.
    """
    runs = []
    for entry in listed(stored):
        if isinstance(entry, list):
            runs.append(load_run(*entry))
        else:
            found = load_runs([RECORDED if entry == "recorded" else Path(entry).expanduser()])
            runs += [_cut(run, given) for run in found]
    if models := [hub.model_name(model) for model in listed(given.get("model", []))]:
        runs = [run for run in runs if run.model in models]
    if datasets := [str(name).lower() for name in listed(given.get("datasets", []))]:
        runs = [run for run in runs if run.dataset.lower() in datasets]
    if not runs:
        raise SareError(f"None of the stored runs is of {' or '.join([*models, *datasets]) or 'any model'}.")
    return runs


def _latest_file(out: Path) -> Path:
    """latest.json, unless the user has a file of their own by that name."""
    usual, spare = out / "latest.json", out / "latest-sare-runs.json"
    return spare if spare.exists() or (usual.exists() and _read_latest(usual) is None) else usual


def _read_latest(file: Path) -> dict[str, dict[str, Any]] | None:
    try:
        latest = json.loads(file.read_text(encoding="utf-8"))
    except OSError, ValueError:
        return None
    is_ours = isinstance(latest, dict) and set(latest) == {"asked", "runs"}
    return latest if is_ours and all(isinstance(part, dict) for part in latest.values()) else None


def _last_selection(out: Path) -> tuple[Request, list[Run], str]:
    """The last request, those of its runs that are still there, and a note of any that are not."""
    latest = _read_latest(_latest_file(out))
    if latest is None:
        return {}, [], ""
    kept = {path: size for path, size in latest["runs"].items() if (out / path / "traces.parquet").exists()}
    runs = [load_run(out / path, *listed(size)) for path, size in kept.items()]
    if len(kept) == len(latest["runs"]):
        return _without_blanks(latest["asked"]), runs, ""
    # A request whose runs were deleted is not taken up again unasked.
    return {}, runs, "Runs that were last asked for have since been deleted, so they are not shown."


def _require_model(asked: Request, recorded: list[Run]) -> None:
    """The default model stands in only for a dataset or file that the recorded runs do not have."""
    names = {str(dataset).lower() for dataset in listed(asked.get("datasets", []))}
    is_new_source = "trace_file" in asked or (names and not names & {run.dataset for run in recorded})
    if "model" not in asked and not is_new_source:
        settings = ", ".join(f"{name} = {value!r}" for name, value in asked.items())
        raise SareError(
            f"No stored or recorded run has {settings}. To make one, also set model and datasets."
        )


def _pick(runs: list[Run], asked: Request) -> list[Run]:
    """Those that the request names, if they are all there. A file is never known by its name alone."""
    datasets = listed(asked.get("datasets", []))
    if "trace_file" in asked or not all(_is_built_in(dataset) for dataset in datasets):
        return []
    datasets = [dataset.lower() for dataset in datasets]
    models = listed(asked.get("model", []))
    if not all(isinstance(model, str | Path) for model in models):
        return []
    models = [hub.model_name(model) for model in models]
    named = [
        run
        for run in runs
        if (not models or run.model in models) and (not datasets or run.dataset in datasets)
    ]
    chosen = [run for run in named if _has_settings(run, asked)]
    cells = {(run.model, run.dataset) for run in chosen}
    if models and datasets:
        is_complete = len(cells) == len(set(models)) * len(set(datasets))
    else:
        is_complete = set(models) <= {run.model for run in chosen}
        is_complete &= set(datasets) <= {run.dataset for run in chosen}
    # One's own runs are all made to fit. Of the recorded ones, those that fit will do.
    is_complete &= all(run.is_recorded or run in chosen for run in named)
    return [_cut(run, asked) for run in chosen] if is_complete else []


def _is_built_in(dataset: object) -> bool:
    return isinstance(dataset, str) and dataset.lower() in (*BENCHMARKS, DEFAULT_DATASET)


def _cut(run: Run, asked: Request) -> Run:
    if not {"n", "samples"} & set(asked):
        return run
    own = dict(zip(("n", "samples"), extent(run), strict=False))
    return load_run(run.path, asked.get("n", own["n"]), asked.get("samples", own.get("samples")))


def _has_settings(run: Run, asked: Mapping[str, Any]) -> bool:
    made = run.manifest["generation"] | run.manifest["measurement"]
    deciding = [name for name in (*DECODING, "dtype", "steps", "kind", "columns") if name in asked]
    n, *samples = extent(run)
    is_whole = run.dataset == "strategyqa" and run.is_recorded  # it has under 800
    is_studied = asked.get("study") and all(run.extra(table) is not None for table in ANATOMY_TABLES)
    study = run.extra("study") if is_studied else None
    return (
        all(made.get(name) == asked[name] for name in deciding)
        and asked.get("think", thinks(run)) == thinks(run)
        and asked.get("n", 0) <= (PAPER_N if is_whole else n)
        and asked.get("samples", 1) <= max(samples, default=1)
        and asked.get("study", 0) <= (0 if study is None else study["id"].nunique())
    )


def _without_blanks(asked: Request) -> Request:
    return {name: value for name, value in asked.items() if value is not None}


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _anchored_dataset(dataset: str | Path) -> str:
    name, _, file = str(dataset).partition("=")
    if _is_built_in(name):
        return f"{name}={sources.anchored(file)}" if file else name
    return sources.anchored(dataset)
