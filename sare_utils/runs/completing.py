"""Find the folder of a model's run on a sample, and add what it lacks."""

import gc
import logging
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from sare_utils.errors import InUse
from sare_utils.inputs import hub
from sare_utils.inputs.problems import digest
from sare_utils.progress import report_gaps
from sare_utils.settings import Settings
from sare_utils.store.folder import RunFolder
from sare_utils.store.manifest import FORMAT, Manifest, is_scored, read_manifest
from sare_utils.store.run import Run, load_run, plain_name
from sare_utils.store.shards import open_shard, take_up_shards

if TYPE_CHECKING:
    from sare_utils.model.language_model import LanguageModel

log = logging.getLogger(__name__)
Loader = Callable[[str | None, str | None], "LanguageModel"]
Manifests = dict[Path, Manifest]


class Sample(NamedTuple):
    rows: pd.DataFrame  # problems to solve, or traces to score
    key: str  # the column that tells them apart
    identity: dict[str, Any]  # all that decides the traces, but for the model


class Cell(NamedTuple):
    model: str
    sample: Sample


def ensure_all(names: list[str], samples: list[Sample], out: Path, settings: Settings) -> list[Run]:
    root, runs = out / "runs", []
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
            from sare_utils.beyond.deep_thinking import ensure_deep_thinking
            from sare_utils.beyond.study import ensure_study

            for run in runs[-len(samples) :]:
                ensure_deep_thinking(run, settings.study, load)
            ensure_study(runs[-len(samples)], settings.study, load)
    return runs


def lacking(out: Path, name: str, sample: Sample, settings: Settings) -> Sample:
    """The part of the sample that is not stored. No model is loaded."""
    for path, manifest in _stored(out / "runs", name, sample, settings).items():
        if manifest["measurement"]["steps"] == settings.steps:
            with (folder := RunFolder(path)).writing():
                done = _settled(folder, sample).values()
            return sample._replace(rows=sample.rows[~sample.rows[sample.key].isin(done)])
    return sample


def fill_shards(out: Path, shard: str, cells: list[Cell], settings: Settings) -> None:
    """One job's work. Each cell's goes to a shard, so that many jobs can serve one run."""
    for name, own in groupby(cells, key=lambda cell: cell.model):
        load = _loader(name, settings.device)
        for _, sample in own:
            stored = _stored(out / "runs", name, sample, settings)
            path, manifest = _choose_folder(out / "runs", name, sample, settings, stored, load)
            _fill(open_shard(RunFolder(path), shard, manifest), manifest, sample, settings, stored, load)


def _loader(name: str, device: str | None) -> Loader:
    """Loads the model at a dtype and revision, on first need, and holds one copy at a time."""
    held: list[LanguageModel] = []

    def load(dtype: str | None, revision: str | None) -> "LanguageModel":
        if not held or dtype not in (None, held[0].dtype_name) or revision not in (None, held[0].revision):
            log.info("Loading %s", name)
            from sare_utils.model.loading import load_model

            held.clear()
            gc.collect()
            held.append(load_model(name, dtype=dtype, device=device, revision=revision))
        return held[0]

    return load


def _model_folder(root: Path, name: str) -> Path:
    return root / plain_name(Path(name).name if Path(name).is_dir() else name)


def _stored(root: Path, name: str, sample: Sample, settings: Settings) -> Manifests:
    """Manifests of runs with the traces asked for, those with the same measure settings first."""
    optional = {"dtype": settings.dtype, "revision": hub.folder_revision(name)}
    wanted = sample.identity | {"model": name} | {key: value for key, value in optional.items() if value}
    files = sorted(_model_folder(root, name).glob(f"{plain_name(wanted['dataset'])}-*/manifest.json"))
    manifests = [(file.parent, read_manifest(file.parent)) for file in files]
    matching = [(path, m) for path, m in manifests if m["generation"] | wanted == m["generation"]]
    return dict(sorted(matching, key=lambda pair: pair[1]["measurement"]["steps"] != settings.steps))


def _choose_folder(
    root: Path, name: str, sample: Sample, settings: Settings, stored: Manifests, load: Loader
) -> tuple[Path, Manifest]:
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
    folder: RunFolder, manifest: Manifest, sample: Sample, settings: Settings, stored: Manifests,
    load: Loader,
) -> None:  # fmt: skip
    wanted, generation = set(sample.rows[sample.key]), manifest["generation"]
    if wanted <= set(_complete(folder, sample.key).values()):
        return
    with folder.writing():
        complete = _settled(folder, sample)
        if not (missing := wanted - set(complete.values())):
            return
        lm = load(generation["dtype"], generation["revision"])
        from sare_utils.runs.recording import Recorder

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


def _settled(folder: RunFolder, sample: Sample) -> dict[str, str]:
    """`_complete`, with what jobs have saved. The caller holds the lock."""
    running, complete = take_up_shards(folder), _complete(folder, sample.key)
    if running and not set(sample.rows[sample.key]) <= set(complete.values()):
        raise InUse(f"Jobs of another command are writing {folder.path}. Wait for them, or cancel them.")
    return complete


def _complete(folder: RunFolder, key: str) -> dict[str, str]:
    """Each id's `key`, for the traces that are in every table they should be."""
    problems, pooled = folder.ids("problems"), folder.ids("pooled")
    return {
        row["id"]: row[key]
        for row in folder.rows("traces", ["id", "problem_id", "unmeasured"])
        if row["id"] in problems and (row["id"] in pooled or row["unmeasured"])
    }
