"""Find the folder of a model's run on a sample, and add what it lacks."""

import logging
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from sare_utils.errors import InUse
from sare_utils.inputs import hub
from sare_utils.inputs.problems import digest
from sare_utils.progress import report_gaps
from sare_utils.runs.identity import Sample, Stored, find_stored, model_folder
from sare_utils.runs.model_source import ModelSource
from sare_utils.settings import Settings
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.manifest import FORMAT, Manifest, is_scored, read_manifest
from sare_utils.store.regrading import store_verdicts
from sare_utils.store.run import Run, load_run, plain_name
from sare_utils.store.shards import open_shard, take_up_shards
from sare_utils.store.superseding import note_asked
from sare_utils.text.response import read_response

log = logging.getLogger(__name__)
_SAMPLED_TRACES = 16


class Cell(NamedTuple):
    model: str
    sample: Sample


def ensure_all(models: list[ModelSource], samples: list[Sample], out: Path, settings: Settings) -> list[Run]:
    root, runs = out / "runs", []
    # Whatever is wrong with the last model should not show after hours spent on the first.
    for model in models:
        if not model.given and not all(find_stored(root, model, sample, settings) for sample in samples):
            hub.local_copy(model.name)
    for model in models:
        for sample in samples:
            path = _ensure(root, model, sample, settings)
            note_asked(path, sample.file)
            store_verdicts(RunFolder(path))
            size = sample.rows["problem_id"].nunique() if sample.kinds else len(sample.rows)
            runs.append(load_run(path, size, settings.samples))
            report_gaps(runs[-1].traces[["id", "unmeasured", "undefined_steps"]].to_dict("records"))
        if settings.study:
            _study(model, runs[-len(samples) :], settings.study)
        model.release()
    return runs


def _study(model: ModelSource, runs: list[Run], n: int) -> None:
    """What takes the runs' own precision comes first, so that the model is loaded as seldom as can be."""
    from sare_utils.beyond.anatomy import ensure_anatomy
    from sare_utils.beyond.deep_thinking import ensure_deep_thinking
    from sare_utils.beyond.study import ensure_study

    for run in runs:
        ensure_deep_thinking(run, n, model.load)
    ensure_anatomy(runs[0], n, model.load)
    if model.given:
        log.warning(
            "A loaded model is never cast, so the study leaves out the ablations' two precisions and "
            "shortcuts. For those, give the model's Hub id or its folder."
        )
    else:
        ensure_study(runs[0], n, model.load)


def lacking(out: Path, name: str, sample: Sample, settings: Settings) -> Sample:
    """The part of the sample that is not stored. No model is loaded."""
    for stored in find_stored(out / "runs", ModelSource(name), sample, settings):
        if stored.has_step_mode:
            with (folder := RunFolder(stored.path)).writing():
                return sample._replace(rows=sample.rows[~sample.rows["id"].isin(_settled(folder, sample))])
    return sample


def fill_shards(out: Path, shard: str, cells: list[Cell], settings: Settings) -> None:
    """One job's work. Each cell's goes to a shard, so that many jobs can serve one run."""
    for name, own in groupby(cells, key=lambda cell: cell.model):
        model = ModelSource(name, settings.device)
        for _, sample in own:
            _ensure(out / "runs", model, sample, settings, shard)
        model.release()


def _ensure(
    root: Path, model: ModelSource, sample: Sample, settings: Settings, shard: str | None = None
) -> Path:
    """The folder of the run, to which, or to whose shard, what it lacked has been added."""
    stored = find_stored(root, model, sample, settings)
    is_known = stored and stored[0].has_step_mode and not _may_have_thought_unasked(stored[0])
    if is_known and not shard and _is_complete(RunFolder(stored[0].path), sample):
        return stored[0].path
    begun = stored[0].manifest["generation"] if stored else {}
    lm = model.load(begun.get("dtype", settings.dtype), begun.get("revision"))
    from sare_utils.runs.recording import Recorder, require_same_prompts

    suited = sample.suit(settings, lm.thinking)
    generation = {"model": model.name, "revision": lm.revision, "dtype": lm.dtype_name} | sample.identity(
        suited
    )
    measurement = {"steps": suited.steps}
    manifest = Manifest(format=FORMAT, generation=generation, measurement=measurement, thinking=lm.thinking)
    same_traces = find_stored(root, model, sample, settings, lm.thinking)
    same_traces = [each for each in same_traces if each.manifest["generation"] == generation]
    if same_traces and same_traces[0].has_step_mode:
        path = same_traces[0].path
    else:
        stamp = digest({"generation": generation, "measurement": measurement})[:8]
        path = model_folder(root, model.name) / f"{plain_name(sample.source['dataset'])}-{stamp}"
    for each in same_traces:
        require_same_prompts(lm, each, sample, suited)

    folder = open_shard(RunFolder(path), shard, manifest) if shard else RunFolder(path)
    with folder.writing():
        complete = _settled(folder, sample)
        if missing := set(sample.rows["id"]) - complete:
            log.info("Running %d of %s", len(missing), generation["dataset"])
            if (folder.path / "manifest.json").exists():
                manifest = read_manifest(folder.path) | {"generation": generation, "thinking": lm.thinking}
            recorder = Recorder(lm, folder, manifest, suited)
            if is_scored(manifest):
                recorder.score(sample.rows, complete)
            else:
                recorder.record(
                    sample.rows, complete, _merged(each for each in same_traces if each.path != folder.path)
                )
        elif "thinking" not in (manifest := read_manifest(folder.path)):
            write_json(folder.path / "manifest.json", manifest | {"thinking": lm.thinking})
    return path


def _may_have_thought_unasked(stored: Stored) -> bool:
    """An older run left a template's switch at its default, and only the model can say what that was."""
    if "thinking" in stored.manifest or is_scored(stored.manifest):
        return False
    folder = RunFolder(stored.path)
    prompts = {row["id"]: row["prompt"] for row in folder.rows("problems", ["id", "prompt"])}
    traces = folder.rows("traces", ["id", "response"])[:_SAMPLED_TRACES]
    return any(read_response(row["response"], prompts.get(row["id"], "")).thinking for row in traces)


def _merged(siblings: Iterable[Stored]) -> list[RunFolder]:
    folders = [RunFolder(each.path) for each in siblings]
    for folder in folders:
        if folder.parts.exists():
            with folder.writing():
                log.info("Took up the unfinished %s", folder.path)
    return folders


def _is_complete(folder: RunFolder, sample: Sample) -> bool:
    wanted = set(sample.rows["id"])
    if wanted <= _complete(folder):
        return True
    with folder.writing():
        return wanted <= _settled(folder, sample)


def _settled(folder: RunFolder, sample: Sample) -> set[str]:
    """`_complete`, with what jobs have saved. The caller holds the lock."""
    running, complete = take_up_shards(folder), _complete(folder)
    if running and not set(sample.rows["id"]) <= complete:
        raise InUse(f"Jobs of another command are writing {folder.path}. Wait for them, or cancel them.")
    return complete


def _complete(folder: RunFolder) -> set[str]:
    """The ids of the traces that are in every table they should be."""
    problems, pooled = folder.ids("problems"), folder.ids("pooled")
    rows = folder.rows("traces", ["id", "unmeasured"])
    return {row["id"] for row in rows if row["id"] in problems and (row["id"] in pooled or row["unmeasured"])}
