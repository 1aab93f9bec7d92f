"""What each `sare` command does with its parsed arguments. Each imports only what it needs."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from sare_utils.analysis.options import Analysis
from sare_utils.beyond.strategies import outcomes
from sare_utils.book.building import Build, build
from sare_utils.book.notebooks import copy_out
from sare_utils.cli.listing import describe_runs
from sare_utils.cli.scores import report_detector, report_scores
from sare_utils.errors import SareError
from sare_utils.inputs import hub
from sare_utils.inputs.problems import read_dataset
from sare_utils.locations import RECORDED, output_dir
from sare_utils.runs import ensure, selection
from sare_utils.settings import DEFAULT_DATASET, DEFAULT_MODEL, PAPER_DATASETS, PAPER_MODELS, Settings
from sare_utils.store.run import Run, load_run, load_runs


def run(options: Namespace) -> None:
    (how, out), training = _prepare(options), _training(options)
    models, datasets = _cells(options)
    settings, detector = _given(options, Settings), _detector(options)
    if detector:
        settings = ensure.settings_for(detector, models, settings)
    asked = {"model": models, "datasets": datasets} | settings
    runs = selection.compute(asked, out)
    selection.remember(asked, runs, out)
    for each in runs if detector else []:
        report_detector(each, detector.assess(each), out / "tables")
    if options.share:
        from sare_utils.runs.sharing import share

        share(runs, output_dir(options.share), Analysis(**how.analysis), training)
    _finish(runs, options, how, out)


def score(options: Namespace) -> None:
    (how, out), settings = _prepare(options), _given(options, Settings)
    training = _training(options)
    detector = _detector(options)
    files = {"requests": options.requests, "golds": options.golds, "detector": detector}
    scored = ensure.score(options.file, options.model, out, **files, **settings)
    asked = {"model": options.model, "trace_file": options.file, "request_file": options.requests}
    selection.remember(asked | {"gold_file": options.golds} | settings, [scored], out)
    whole = load_run(scored.path)  # however few were asked for this time
    if detector:
        report_detector(whole, detector.assess(whole), out / "tables")
    else:
        report_scores(whole, out / "tables")
    if options.share:
        from sare_utils.runs.sharing import share_labelled_steps

        share_labelled_steps(scored, output_dir(options.share), Analysis(**how.analysis), training)
    _finish([scored], options, how, out)


def fit(options: Namespace) -> None:
    from sare_utils.beyond.detector import fit_detector

    labelled = load_runs(options.labelled or [])
    runs = [run for run in load_runs(options.folders) if run.path not in {each.path for each in labelled}]
    detector = fit_detector(runs, labelled=labelled)
    detector.save(options.out)
    print(f"Saved {detector} as {options.out}")


def resample(options: Namespace) -> None:
    chosen, runs = Settings(**_given(options, Settings)), (load_run(options.run), load_runs(options.labelled))
    from sare_utils.beyond import resampling

    for name, rows in outcomes(
        resampling.resample(*runs, options.n, chosen.device, chosen.batch_size)
    ).items():
        print(f"{name}: {rows['right'].mean():.1%} right, for {rows['tokens'].mean():.0f} tokens a question")


def book(options: Namespace) -> None:
    _finish(load_runs(options.folders or [RECORDED]), options, *_prepare(options))


def runs(options: Namespace) -> None:
    print(describe_runs([Path(each) for each in options.folders] or [output_dir(options.out) / "runs"]))


def notebooks(options: Namespace) -> None:
    folder = Path(options.folder).expanduser()
    print(f"Wrote {len(copy_out(folder))} files to {folder}, and replaced none.")


def download(options: Namespace) -> None:
    models, datasets = _cells(options)
    for dataset in datasets:
        print(f"{dataset}: {len(read_dataset(dataset, Settings())[1])} problems")
    for model in models:
        print(f"{model}: {hub.fetch_model(hub.model_name(model))[0]}")


def _detector(options: Namespace) -> Any:
    if options.detector is None:
        return None
    from sare_utils.beyond.detector import load_detector

    return load_detector(options.detector)


def _cells(options: Namespace) -> tuple[list[str], list[str]]:
    if not options.paper:
        return options.model or [DEFAULT_MODEL], options.dataset or [DEFAULT_DATASET]
    # Named models replace the paper's, and NAME=FILE replaces that benchmark's download.
    given = {dataset.partition("=")[0].lower(): dataset for dataset in options.dataset or []}
    datasets = {name: name for name in PAPER_DATASETS} | given
    return options.model or list(PAPER_MODELS), list(datasets.values())


def _given(options: Namespace, of: type) -> dict[str, Any]:
    values = {field.name: getattr(options, field.name) for field in fields(of) if field.name in options}
    return {name: dict(value) if isinstance(value, list) else value for name, value in values.items()}


def _prepare(options: Namespace) -> tuple[Build, Path]:
    """Check what the book will need, before the model runs."""
    Analysis(**(analysis := _given(options, Analysis)))
    edited = Path(options.notebooks).expanduser() if options.notebooks else None
    how, out = Build(analysis, edited, options.repository, options.pdf), output_dir(options.out)
    if not options.no_book:
        how.require_possible(out)
    return how, out


def _training(options: Namespace) -> list[Run]:
    if options.train_on and not options.share:
        raise SareError("--train-on goes with --share. To train a detector of your own, use `sare fit`.")
    return load_runs(options.train_on) if options.train_on else []


def _finish(runs: Sequence[Run], options: Namespace, how: Build, out: Path) -> None:
    for each in runs:
        print(f"{each.label}: {_tally(each)}.\n  Stored in {each.path}", flush=True)
    if not options.no_book:
        print(f"Open {build(runs, out, how)}")


def _tally(stored: Run) -> str:
    traces, known = stored.traces, stored.traces["correct"].dropna()
    counts = {
        "not graded": len(traces) - len(known),
        "with no final answer": (~traces["parsed"]).sum(),
        "not measured": (traces["unmeasured"] != "").sum(),
    }
    parts = [f"{len(traces)} traces", *([f"{known.mean():.0%} right"] if len(known) else [])]
    parts += [f"{count} {what}" for what, count in counts.items() if count]
    return ", ".join([*parts, f"{len(stored.steps)} steps"])
