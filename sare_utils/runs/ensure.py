"""Load a run, computing only what it lacks. The command and the notebooks both come through here."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sare_utils.inputs.problems import in_seeded_order, problems_digest, read_dataset
from sare_utils.inputs.sources import Source, is_named
from sare_utils.inputs.traces import load_traces, traces_digest, traces_name
from sare_utils.locations import output_dir
from sare_utils.runs.completing import ensure_all
from sare_utils.runs.identity import Sample
from sare_utils.runs.jobs import fill_by_jobs
from sare_utils.runs.model_source import Model, ModelSource
from sare_utils.settings import (
    BUILTIN_N,
    DEFAULT_DATASET,
    DEFAULT_MODEL,
    PAPER_N,
    SCORING,
    Settings,
    checked_settings,
)
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.run import Run, load_run
from sare_utils.store.samples import with_samples

if TYPE_CHECKING:
    from sare_utils.beyond.detector import Detector

log = logging.getLogger(__name__)


def ensure_run(
    model: Model = DEFAULT_MODEL,
    dataset: Source = DEFAULT_DATASET,
    out: str | Path | None = None,
    **settings: Any,
) -> Run:
    """One model's run on `NAME`, `NAME=FILE` or your own questions. `settings` are those of `Settings`."""
    return ensure_runs([model], [dataset], out, **settings)[0]


def ensure_runs(
    models: Sequence[Model], datasets: Sequence[Source], out: str | Path | None = None, **settings: Any
) -> list[Run]:
    """A run for each model on each dataset. A model is loaded only if one of its runs lacks something."""
    chosen = checked_settings(settings)
    given = [ModelSource(model, chosen.device) for model in models]
    sources = list({(each.name, each.revision, each.dtype): each for each in given}.values())
    distinct = {str(each) if is_named(each) else id(each): each for each in datasets}
    samples = [_problems(dataset, chosen) for dataset in distinct.values()]
    if chosen.jobs or chosen.slurm is not None:
        fill_by_jobs(sources, samples, output_dir(out), chosen)
    return ensure_all(sources, samples, output_dir(out), chosen)


def score(
    file: Source,
    model: Model,
    out: str | Path | None = None,
    *,
    requests: "Source | None" = None,
    golds: "Source | None" = None,
    detector: "str | Path | Detector | None" = None,
    **settings: Any,
) -> Run:
    """Measure the traces in a file with a model, and store them as a run.

    `file`, `requests` and `golds` are as for `load_traces`. A `detector`, or its file, gives a `p_wrong`.
    `settings` are those of `Settings` that do not concern generating.
    """
    chosen = checked_settings(settings, SCORING)
    reader = ModelSource(model, chosen.device)
    if isinstance(detector, str | Path):
        from sare_utils.beyond.detector import load_detector

        detector = load_detector(detector)
    if detector:
        detector.require_made_for(reader.name, reader.revision, chosen.steps)
    traces = load_traces(file, requests, chosen.columns, chosen.kind, golds)
    source = {"dataset": traces_name(file, traces), "traces_digest": traces_digest(traces)}
    sample = Sample(in_seeded_order(traces, chosen.seed).iloc[: chosen.n], source, file=_full_path(file))
    (run,) = ensure_all([reader], [sample], output_dir(out), chosen)
    if run.authorship:
        log.warning(run.authorship)
    if detector:
        _store_p_wrong(run.path, detector)
        run = load_run(run.path, len(run.traces))
    return run


def _full_path(source: object) -> str:
    """Of a file, also as `NAME=FILE`. Anything else has none."""
    texts = [str(source), str(source).partition("=")[2]] if isinstance(source, str | Path) else []
    paths = [Path(text).expanduser() for text in texts if text]
    return next((str(path.resolve()) for path in paths if path.exists()), "")


def _store_p_wrong(path: Path, detector: "Detector") -> None:
    with (folder := RunFolder(path)).writing():
        run = load_run(path)
        traces = folder.table("traces").to_pandas()
        found = {"p_wrong": traces["id"].map(detector.p_wrong(run))}
        if detector.step_stack:
            found["suspect_step"] = traces["id"].map(detector.suspect_steps(run)).astype("Int64")
        folder.put("traces", traces.drop(columns="suspect_step", errors="ignore").assign(**found))
        write_json(path / "manifest.json", run.manifest | {"detector": repr(detector)})


def _problems(dataset: Source, settings: Settings) -> Sample:
    name, problems = read_dataset(dataset, settings)
    n = settings.n or (BUILTIN_N if name == DEFAULT_DATASET else PAPER_N)
    if settings.n and n > len(problems):
        log.info("%s has only %d problems.", name, len(problems))
    source = {"dataset": name, "problems_digest": problems_digest(problems, settings.prompt)}
    rows = with_samples(in_seeded_order(problems, settings.seed).iloc[:n], settings)
    sample = Sample(rows, source, kinds=tuple(sorted(set(problems["kind"]))), file=_full_path(dataset))
    sample.identity(settings)  # refuses a bad prompt, before any model loads
    return sample
