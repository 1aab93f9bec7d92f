"""Load a run, computing only what it lacks. The command and the notebooks both come through here."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sare_utils.inputs import hub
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
    NO_THINKING,
    PAPER_N,
    SCORING,
    Settings,
    checked_settings,
)
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.run import Run, load_run
from sare_utils.store.samples import with_samples
lazy from sare_utils.beyond.detector import Detector

log = logging.getLogger(__name__)
_OF_STEPS = ["suspect_step", "step_risks"]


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
    requests: Source | None = None,
    golds: Source | None = None,
    detector: str | Path | Detector | None = None,
    **settings: Any,
) -> Run:
    """Measure the traces in a file with a model, and store them as a run.

    `file`, `requests` and `golds` are as for `load_traces`. A `detector`, its file or its model's name puts
    bare questions into its training prompt, and gives each trace a `p_wrong` or a `why_unscored`.
    `settings` are those of `Settings` that do not concern generating.
    """
    chosen = checked_settings(settings, SCORING)
    reader = ModelSource(model, chosen.device)
    if isinstance(detector, str | Path):
        from sare_utils.beyond.detector import load_detector

        detector = load_detector(detector)
    if detector:
        chosen = checked_settings(settings_for(detector, [model], settings, SCORING), SCORING)
    traces = load_traces(file, requests, chosen.columns, chosen.kind, golds)
    if detector:
        traces = detector.with_prompts(traces)
    source = {"dataset": traces_name(file, traces), "traces_digest": traces_digest(traces)}
    sample = Sample(in_seeded_order(traces, chosen.seed).iloc[: chosen.n], source, file=_full_path(file))
    (run,) = ensure_all([reader], [sample], output_dir(out), chosen)
    if run.authorship:
        log.warning(run.authorship)
    if detector:
        _store_p_wrong(run.path, detector)
        run = load_run(run.path, len(run.traces))
    return run


def settings_for(
    detector: Detector, models: Sequence[Model], given: dict[str, Any], allowed: Sequence[str] = ()
) -> dict[str, Any]:
    """The `given` settings, over those that the `detector` was trained with. It must suit the `models`."""
    trained = detector.settings | {
        "steps": detector.steps,
        "think": detector.settings.get("prompt") == "thinking",
    }
    settings = {name: value for name, value in trained.items() if name in allowed or not allowed} | given
    steps = checked_settings(settings).suited_to(NO_THINKING).steps
    for source in map(ModelSource, models):
        # Another name may hold the same weights, and only its files can tell.
        must_compare = source.revision is None and source.name != detector.model and detector.weights
        revision = hub.fetch_model(source.name)[1] if must_compare else source.revision
        detector.require_made_for(source.name, revision, steps)
    return settings


def _full_path(source: object) -> str:
    """Of a file, also as `NAME=FILE`. Anything else has none."""
    texts = [str(source), str(source).partition("=")[2]] if isinstance(source, str | Path) else []
    paths = [Path(text).expanduser() for text in texts if text]
    return next((str(path.resolve()) for path in paths if path.exists()), "")


def _store_p_wrong(path: Path, detector: Detector) -> None:
    with (folder := RunFolder(path)).writing():
        run = load_run(path)
        traces = folder.table("traces").to_pandas()
        found = detector.assess(run).set_index("id").loc[traces["id"]].reset_index()
        names = ["p_wrong", "p_wrong_alone", "why_unscored", *(_OF_STEPS if detector.step_stack else [])]
        traces = traces.drop(columns=_OF_STEPS, errors="ignore").assign(**dict(found[names].items()))
        folder.put(
            "traces", traces.assign(answer=traces["answer"].mask(traces["answer"] == "", found["answer"]))
        )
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
