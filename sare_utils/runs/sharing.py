"""Copy runs without the benchmarks' text or the pooled states, so that they can be published."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from sare_utils.analysis.options import Analysis
from sare_utils.beyond.first_error import step_table
from sare_utils.beyond.rivals import learned_scores
from sare_utils.errors import SareError
from sare_utils.locations import RECORDED_STEPS
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.manifest import read_manifest
from sare_utils.store.run import Run, plain_name

_SHARED = ("traces", "study", "example", "deep_thinking", "resampling", "suspects")
_TRACES_WITH_TOKENS = 30  # right ones, and as many wrong ones
_TITLES = {"mr_gsm8k.jsonl": "MR-GSM8K", "processbench_gsm8k.jsonl": "ProcessBench"}


def share(runs: Sequence[Run], folder: Path, analysis: Analysis) -> None:
    """What needs the pooled states is computed now, and goes along as out-of-fold scores."""
    if any(run.path.parents[1] == folder for run in runs):
        raise SareError(f"{folder} holds the runs themselves. Share them to another folder.")
    for run, scores in zip(runs, learned_scores(runs, analysis), strict=True):
        source, copy = RunFolder(run.path), RunFolder(folder / run.path.parent.name / run.path.name)
        for table in _SHARED:
            if (rows := run.extra(table)) is not None:
                copy.put(table, rows)
        copy.put("steps", run.steps)
        if (tokens := run.extra("tokens")) is not None and run.dataset == "gsm8k":
            shown = run.traces.groupby("correct").head(_TRACES_WITH_TOKENS)["id"]
            copy.put("tokens", tokens[tokens["id"].isin(shown)])
        if scores is not None:
            copy.put("scores", scores)
        part = len(run.traces) / len(source.ids("traces"))
        seconds = {"seconds": round(run.manifest.get("seconds", 0) * part, 2), "unfinished": False}
        write_json(copy.path / "manifest.json", run.manifest | seconds)


def share_labelled_steps(run: Run, folder: Path, analysis: Analysis) -> None:
    """Others wrote these traces, so only numbers go along."""
    copy = RunFolder(folder / plain_name(run.label))
    copy.put("labelled_steps", step_table(run, analysis))
    write_json(copy.path / "manifest.json", run.manifest)


def recorded_steps() -> tuple[str, dict[str, pd.DataFrame]]:
    """The model that read the recorded labelled steps, and their tables by dataset."""
    made = {folder: read_manifest(folder)["generation"] for folder in sorted(RECORDED_STEPS.glob("*/"))}
    (model,) = {Path(each["model"]).name for each in made.values()}
    return model, {
        _TITLES[each["dataset"]]: RunFolder(folder).table("labelled_steps").to_pandas()
        for folder, each in made.items()
    }
