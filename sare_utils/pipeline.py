"""Load a run, computing only what it lacks. The command and the notebooks both come through here."""

import gc
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from sare_utils import hub, prompts
from sare_utils.locations import output_dir
from sare_utils.problems import digest, in_seeded_order, read_dataset
from sare_utils.progress import report_gaps
from sare_utils.settings import (
    BUILTIN_N,
    DECODING,
    DEFAULT_DATASET,
    DEFAULT_MODEL,
    PAPER_N,
    SCORING,
    Settings,
    checked_settings,
)
from sare_utils.store import (
    FORMAT,
    Run,
    RunFolder,
    is_scored,
    load_run,
    plain_name,
    read_manifest,
    write_json,
)
from sare_utils.traces import load_traces

if TYPE_CHECKING:
    from sare_utils.detector import Detector
    from sare_utils.models import LanguageModel

log = logging.getLogger(__name__)
Loader = Callable[[str | None, str | None], "LanguageModel"]
Manifests = dict[Path, dict[str, Any]]


class _Sample(NamedTuple):
    rows: pd.DataFrame  # problems to solve, or traces to score
    key: str  # the column that tells them apart
    identity: dict[str, Any]  # all that decides the traces, but for the model


def ensure_run(
    model: str | Path = DEFAULT_MODEL,
    dataset: str = DEFAULT_DATASET,
    out: str | Path | None = None,
    **settings: Any,
) -> Run:
    """One model's run on `NAME`, `NAME=FILE` or `FILE`. `settings` are the fields of `Settings`."""
    return ensure_runs([model], [dataset], out, **settings)[0]


def ensure_runs(
    models: Sequence[str | Path], datasets: Sequence[str], out: str | Path | None = None, **settings: Any
) -> list[Run]:
    """A run for each model on each dataset. A model is loaded only if one of its runs lacks something."""
    chosen = checked_settings(settings)
    names = list(dict.fromkeys(map(hub.model_name, models)))
    samples = [_problems(str(dataset), chosen) for dataset in dict.fromkeys(datasets)]
    return _ensure_all(names, samples, out, chosen)


def score(
    file: str | Path,
    model: str | Path,
    out: str | Path | None = None,
    *,
    requests: str | Path | None = None,
    detector: "str | Path | Detector | None" = None,
    **settings: Any,
) -> Run:
    """Measure the traces in a file with a model, and store them as a run.

    `requests` is a batch job's input file. A `detector`, or its file, gives each trace a `p_wrong`.
    `settings` are those of `Settings` that do not concern generating.
    """
    chosen, name = checked_settings(settings, SCORING), hub.model_name(model)
    if isinstance(detector, str | Path):
        from sare_utils.detector import load_detector

        detector = load_detector(detector)
    if detector:
        detector.require_made_for(name, hub.folder_revision(name), chosen.steps)
    traces = load_traces(file, requests, chosen.columns, chosen.kind)
    identity = {
        "dataset": Path(file).name,
        "traces_digest": digest([digest(row) for row in traces.to_numpy().tolist()]),
        "seed": chosen.seed,
        "chat_template_args": chosen.chat_template_args,
    }
    sample = _Sample(in_seeded_order(traces, chosen.seed).iloc[: chosen.n], "id", identity)
    (run,) = _ensure_all([name], [sample], out, chosen)
    if run.authorship:
        log.warning(run.authorship)
    if detector:
        _store_p_wrong(run.path, detector)
        run = load_run(run.path, len(run.traces))
    return run


def _store_p_wrong(path: Path, detector: "Detector") -> None:
    with (folder := RunFolder(path)).writing():
        run = load_run(path)
        traces = folder.table("traces").to_pandas()
        found = {"p_wrong": traces["id"].map(detector.p_wrong(run))}
        if detector.step_stack:
            found["suspect_step"] = traces["id"].map(detector.suspect_steps(run)).astype("Int64")
        folder.put("traces", traces.drop(columns="suspect_step", errors="ignore").assign(**found))
        write_json(path / "manifest.json", run.manifest | {"detector": repr(detector)})


def _problems(dataset: str, settings: Settings) -> _Sample:
    name, problems = read_dataset(dataset, settings)
    n = settings.n or (BUILTIN_N if name == DEFAULT_DATASET else PAPER_N)
    if settings.n and n > len(problems):
        log.info("%s has only %d problems.", name, len(problems))
    forms = prompts.FORMS[1:] if settings.prompt == "auto" else [settings.prompt]
    identity = {
        "dataset": name,
        "problems_digest": digest(sorted(problems[["problem_id", "kind", "aliases"]].to_numpy().tolist())),
        "templates_digest": digest(
            [prompts.template(k, f) for k in sorted(set(problems["kind"])) for f in forms]
        ),
    } | {setting: getattr(settings, setting) for setting in DECODING}
    return _Sample(in_seeded_order(problems, settings.seed).iloc[:n], "problem_id", identity)


def _ensure_all(
    names: list[str], samples: list[_Sample], out: str | Path | None, settings: Settings
) -> list[Run]:
    root, runs = output_dir(out) / "runs", []
    # Whatever is wrong with the last model should not show after hours spent on the first.
    for name in names:
        if not all(_stored(root, name, sample, settings) for sample in samples):
            hub.local_copy(name)
    for name in names:
        load = _loader(name, settings.device)
        for sample in samples:
            stored = _stored(root, name, sample, settings)
            path, manifest = _choose_folder(root, name, sample, settings, stored, load)
            _fill(RunFolder(path), manifest, sample, settings, stored, load)
            runs.append(load_run(path, len(sample.rows)))
            report_gaps(runs[-1].traces[["id", "unmeasured", "undefined_steps"]].to_dict("records"))
        if settings.study:
            from sare_utils.deep_thinking import ensure_deep_thinking
            from sare_utils.study import ensure_study

            for run in runs[-len(samples) :]:
                ensure_deep_thinking(run, settings.study, load)
            ensure_study(runs[-len(samples)], settings.study, load)
    return runs


def _loader(name: str, device: str | None) -> Loader:
    """Loads the model at a dtype and revision, on first need, and holds one copy at a time."""
    held: list[LanguageModel] = []

    def load(dtype: str | None, revision: str | None) -> "LanguageModel":
        if not held or dtype not in (None, held[0].dtype_name) or revision not in (None, held[0].revision):
            log.info("Loading %s", name)
            from sare_utils.loading import load_model

            held.clear()
            gc.collect()
            held.append(load_model(name, dtype=dtype, device=device, revision=revision))
        return held[0]

    return load


def _model_folder(root: Path, name: str) -> Path:
    return root / plain_name(Path(name).name if Path(name).is_dir() else name)


def _stored(root: Path, name: str, sample: _Sample, settings: Settings) -> Manifests:
    """Manifests of runs with the traces asked for, those with the same measure settings first."""
    optional = {"dtype": settings.dtype, "revision": hub.folder_revision(name)}
    wanted = sample.identity | {"model": name} | {key: value for key, value in optional.items() if value}
    files = sorted(_model_folder(root, name).glob(f"{plain_name(wanted['dataset'])}-*/manifest.json"))
    manifests = [(file.parent, read_manifest(file.parent)) for file in files]
    matching = [(path, m) for path, m in manifests if m["generation"] | wanted == m["generation"]]
    return dict(sorted(matching, key=lambda pair: pair[1]["measurement"]["steps"] != settings.steps))


def _choose_folder(
    root: Path, name: str, sample: _Sample, settings: Settings, stored: Manifests, load: Loader
) -> tuple[Path, dict[str, Any]]:
    """The run's folder, and the manifest that a new one starts with."""
    if stored:
        generation = next(iter(stored.values()))["generation"]
    else:
        lm = load(settings.dtype, None)
        generation = {"model": name, "revision": lm.revision, "dtype": lm.dtype_name} | sample.identity
    identity = {"generation": generation, "measurement": {"steps": settings.steps}}
    path = _model_folder(root, name) / f"{plain_name(generation['dataset'])}-{digest(identity)[:8]}"
    path = next((at for at, manifest in stored.items() if manifest | identity == manifest), path)
    return path, {"format": FORMAT} | identity


def _fill(
    folder: RunFolder, manifest: dict[str, Any], sample: _Sample, settings: Settings, stored: Manifests,
    load: Loader,
) -> None:  # fmt: skip
    wanted, generation = set(sample.rows[sample.key]), manifest["generation"]
    if wanted <= set(_complete(folder, sample.key).values()):
        return
    with folder.writing():
        complete = _complete(folder, sample.key)
        if not (missing := wanted - set(complete.values())):
            return
        lm = load(generation["dtype"], generation["revision"])
        from sare_utils.recording import Recorder

        log.info("Running %d of %s", len(missing), generation["dataset"])
        begun = (folder.path / "manifest.json").exists()
        recorder = Recorder(lm, folder, read_manifest(folder.path) if begun else manifest, settings)
        if is_scored(manifest):
            recorder.score(sample.rows, set(complete))
            return
        siblings = [
            RunFolder(at) for at, m in stored.items() if at != folder.path and m["generation"] == generation
        ]
        for sibling in siblings:
            if sibling.parts.exists():
                with sibling.writing():
                    log.info("Took up the unfinished %s", sibling.path)
        recorder.record(sample.rows, set(complete), siblings)


def _complete(folder: RunFolder, key: str) -> dict[str, str]:
    """Each id's `key`, for the traces that are in every table they should be."""
    problems, pooled = folder.ids("problems"), folder.ids("pooled")
    return {
        row["id"]: row[key]
        for row in folder.rows("traces", ["id", "problem_id", "unmeasured"])
        if row["id"] in problems and (row["id"] in pooled or row["unmeasured"])
    }
