"""Load a run, computing only what it lacks. The command and the notebooks both come through here."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from sare_utils import hub, prompts
from sare_utils.errors import SareError
from sare_utils.locations import output_dir
from sare_utils.problems import digest, in_seeded_order, read_dataset
from sare_utils.settings import BUILTIN_N, DEFAULT_DATASET, DEFAULT_MODEL, PAPER_N, Settings
from sare_utils.store import FORMAT, Run, RunFolder, load_run, plain_name, read_manifest

if TYPE_CHECKING:
    from sare_utils.models import LanguageModel

log = logging.getLogger(__name__)
_DECIDE_TRACES = ("seed", "temperature", "top_p", "max_new_tokens", "retries", "prompt", "chat_template_args")


class _Sample(NamedTuple):
    problems: pd.DataFrame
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
    known = [setting.name for setting in fields(Settings)]
    if unknown := set(settings) - set(known):
        raise SareError(
            f"Unknown setting {', '.join(sorted(unknown))}. The settings are: {', '.join(known)}."
        )
    chosen, root = Settings(**settings), output_dir(out) / "runs"
    names = list(dict.fromkeys(map(hub.model_name, models)))
    # Whatever is wrong with the last dataset or model should not show after hours spent on the first.
    samples = [_sample(str(dataset), chosen) for dataset in dict.fromkeys(datasets)]
    for name in names:
        if not all(_stored(root, name, sample, chosen) for sample in samples):
            hub.local_copy(name)
    runs = []
    for name in names:
        load = _loader(name, chosen.device)
        runs += [_ensure(root, name, sample, chosen, load) for sample in samples]
    return runs


def _sample(dataset: str, settings: Settings) -> _Sample:
    name, problems = read_dataset(dataset)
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
    } | {setting: getattr(settings, setting) for setting in _DECIDE_TRACES}
    return _Sample(in_seeded_order(problems, settings.seed).iloc[:n], identity)


def _loader(name: str, device: str | None) -> Callable[[str | None, str | None], "LanguageModel"]:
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


def _stored(root: Path, name: str, sample: _Sample, settings: Settings) -> dict[Path, dict[str, Any]]:
    """Manifests of runs with the traces asked for, those with the same measure settings first."""
    optional = {"dtype": settings.dtype, "revision": hub.folder_revision(name)}
    wanted = sample.identity | {"model": name} | {key: value for key, value in optional.items() if value}
    files = sorted(_model_folder(root, name).glob(f"{plain_name(wanted['dataset'])}-*/manifest.json"))
    manifests = [(file.parent, read_manifest(file.parent)) for file in files]
    matching = [(path, m) for path, m in manifests if m["generation"] | wanted == m["generation"]]
    return dict(sorted(matching, key=lambda pair: pair[1]["measurement"]["steps"] != settings.steps))


def _ensure(
    root: Path, name: str, sample: _Sample, settings: Settings,
    load: Callable[[str | None, str | None], "LanguageModel"],
) -> Run:  # fmt: skip
    stored = _stored(root, name, sample, settings)
    if stored:
        generation = next(iter(stored.values()))["generation"]
    else:
        lm = load(settings.dtype, None)
        generation = {"model": name, "revision": lm.revision, "dtype": lm.dtype_name} | sample.identity
    identity = {"generation": generation, "measurement": {"steps": settings.steps}}
    path = _model_folder(root, name) / f"{plain_name(generation['dataset'])}-{digest(identity)[:8]}"
    path = next((at for at, manifest in stored.items() if manifest | identity == manifest), path)
    folder, wanted = RunFolder(path), set(sample.problems["problem_id"])

    if not wanted <= set(_complete(folder).values()):
        with folder.writing():
            complete = _complete(folder)
            if not wanted <= set(complete.values()):
                lm = load(generation["dtype"], generation["revision"])
                from sare_utils.recording import Recorder

                log.info(
                    "Running %d problems of %s", len(wanted - set(complete.values())), generation["dataset"]
                )
                manifest = read_manifest(path) if path in stored else {"format": FORMAT} | identity
                siblings = [
                    RunFolder(at) for at, m in stored.items() if at != path and m["generation"] == generation
                ]
                for sibling in siblings:
                    if sibling.parts.exists():
                        with sibling.writing():
                            log.info("Took up the unfinished %s", sibling.path)
                Recorder(lm, folder, manifest, settings).record(sample.problems, set(complete), siblings)
    return load_run(path, len(wanted))


def _complete(folder: RunFolder) -> dict[str, str]:
    """Trace id to problem id, for the traces that are in every table they should be."""
    problems, pooled = folder.ids("problems"), folder.ids("pooled")
    return {
        row["id"]: row["problem_id"]
        for row in folder.rows("traces", ["id", "problem_id", "unmeasured"])
        if row["id"] in problems and (row["id"] in pooled or row["unmeasured"])
    }
