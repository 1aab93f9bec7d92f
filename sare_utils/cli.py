"""The `sare` command."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sare_utils.errors import SareError
from sare_utils.locations import RECORDED, output_dir
from sare_utils.settings import (
    DEFAULT_DATASET,
    DEFAULT_MODEL,
    PAPER_DATASETS,
    PAPER_MODELS,
    SCORING,
    Analysis,
    Settings,
)

if TYPE_CHECKING:
    from sare_utils.store import Run


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    log, handler = logging.getLogger("sare_utils"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        options.command(options)
    except (SareError, OSError) as error:
        print(f"sare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped. Finished traces are saved, and the same command carries on.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sare", description="Re-run the paper on Step-Aware Reasoning Energy, and build its book."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "generate and measure traces, then build the book from them"
    run = commands.add_parser("run", help=about, description=about, allow_abbrev=False)
    run.set_defaults(command=_run)
    run.add_argument(
        "--model", action="append", metavar="ID", help=f"Hub id or folder; repeatable ({DEFAULT_MODEL})"
    )
    run.add_argument(
        "--dataset",
        action="append",
        metavar="NAME|NAME=FILE|FILE",
        help=f"{', '.join(PAPER_DATASETS)}, a local copy of one, or your own questions; repeatable (builtin)",
    )
    run.add_argument("--paper", action="store_true", help="the paper's three models on its six benchmarks")
    run.add_argument("--share", metavar="DIR", help="also copy the runs here, without the benchmarks' text")
    _add_settings(run, fields(Settings))

    about = "measure traces that you have, then build the book from them"
    score = commands.add_parser("score", help=about, description=about, allow_abbrev=False)
    score.set_defaults(command=_score)
    score.add_argument("file", metavar="FILE", help="a table, a batch job's output, or a harness's samples")
    score.add_argument("--model", required=True, metavar="ID", help="Hub id or folder")
    score.add_argument("--requests", metavar="FILE", help="a batch job's input file")
    score.add_argument("--detector", metavar="FILE", help="from `sare fit`; gives each trace a p_wrong")
    score.add_argument("--share", metavar="DIR", help="also copy its labelled steps here, as numbers alone")
    _add_settings(score, [setting for setting in fields(Settings) if setting.name in SCORING])

    about = "fit a detector of wrong answers on stored runs, and save it"
    fit = commands.add_parser("fit", help=about, description=about, allow_abbrev=False)
    fit.set_defaults(command=_fit)
    fit.add_argument("folders", nargs="+", metavar="RUN_DIR", help="runs of one model, with graded traces")
    fit.add_argument("--out", required=True, metavar="FILE", help="the detector, as JSON")
    _add_settings(fit, [setting for setting in fields(Analysis) if setting.name == "K"])

    about = "test whether writing a run's traces again from some step mends them"
    again = commands.add_parser("resample", help=about, description=about, allow_abbrev=False)
    again.set_defaults(command=_resample)
    again.add_argument("run", metavar="RUN_DIR", help="a run from `sare run`")
    again.add_argument("labelled", nargs="+", metavar="LABELLED_DIR", help="scored runs with labelled steps")
    again.add_argument("--n", type=int, default=200, metavar="INT", help="the run's last traces to use (200)")
    _add_settings(
        again, [setting for setting in fields(Settings) if setting.name in ("device", "batch_size")]
    )

    about = "build the book from stored runs, with no model and no network"
    book = commands.add_parser("book", help=about, description=about, allow_abbrev=False)
    book.set_defaults(command=_book, no_book=False)
    book.add_argument("folders", nargs="*", metavar="RUNS_DIR", help="where to look (the recorded runs)")

    for command in (run, score):
        command.add_argument("--no-book", action="store_true", help="store the runs and stop")
    for command in (run, score, book):
        command.add_argument("--out", metavar="DIR", help="where runs, book, tables and figures go (output)")
        _add_settings(command, fields(Analysis))
    return parser


def _add_settings(parser: argparse.ArgumentParser, settings: Sequence[Field[Any]]) -> None:
    for setting in settings:
        flag = f"--{setting.name.replace('_', '-')}"
        kind, about = setting.metadata["kind"], setting.metadata["about"]
        if kind is bool:
            parser.add_argument(flag, action="store_true", help=about)
        elif setting.name == "columns":
            parser.add_argument(
                "--column",
                dest="columns",
                action="append",
                type=role_and_name,
                metavar="ROLE=NAME",
                help=about,
            )
        else:
            about += "" if setting.default is None else f" ({setting.default})"
            flags = dict.fromkeys([flag, flag.lower()])
            convert = json_object if kind is dict else kind
            parser.add_argument(
                *flags, type=convert, default=setting.default, metavar=kind.__name__.upper(), help=about
            )


def role_and_name(text: str) -> tuple[str, str]:
    role, name = text.split("=", 1)
    return role, name


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def _values(options: argparse.Namespace, settings: type) -> dict[str, Any]:
    values = {field.name: getattr(options, field.name) for field in fields(settings) if field.name in options}
    return values | {"columns": dict(values["columns"])} if values.get("columns") else values


def _prepare(options: argparse.Namespace) -> tuple[Analysis, Path]:
    """Check what the book will need, before the model runs."""
    from sare_utils import book

    analysis, out = Analysis(**_values(options, Analysis)), output_dir(options.out)
    if not options.no_book:
        book.require_free(out)
    return analysis, out


def _run(options: argparse.Namespace) -> None:
    from sare_utils import latest

    analysis, out = _prepare(options)
    models, datasets = options.model or [DEFAULT_MODEL], options.dataset or [DEFAULT_DATASET]
    if options.paper:
        # Named models replace the paper's, and NAME=FILE replaces that benchmark's download.
        given = {dataset.partition("=")[0].lower(): dataset for dataset in options.dataset or []}
        models = options.model or list(PAPER_MODELS)
        datasets = list(({name: name for name in PAPER_DATASETS} | given).values())
    asked = {"model": models, "datasets": datasets} | _values(options, Settings)
    runs = latest.compute(asked, out)
    latest.remember(asked, runs, out)
    if options.share:
        from sare_utils.sharing import share

        share(runs, output_dir(options.share), analysis)
    _finish(runs, options, analysis, out)


def _score(options: argparse.Namespace) -> None:
    from sare_utils import latest
    from sare_utils.pipeline import score
    from sare_utils.tables import write_scores

    (analysis, out), settings = _prepare(options), _values(options, Settings)
    files = {"requests": options.requests, "detector": options.detector}
    run = score(options.file, options.model, out, **files, **settings)
    asked = {"model": options.model, "trace_file": options.file, "request_file": options.requests}
    latest.remember(asked | settings, [run], out)
    print(f"A row for each trace is in {write_scores(run, out / 'tables' / 'scores')}")
    if options.share:
        from sare_utils.sharing import share_labelled_steps

        share_labelled_steps(run, output_dir(options.share), analysis)
    _finish([run], options, analysis, out)


def _fit(options: argparse.Namespace) -> None:
    from sare_utils.detector import fit_detector
    from sare_utils.store import load_runs

    detector = fit_detector(load_runs(options.folders), Analysis(K=options.K).K)
    detector.save(options.out)
    print(f"Saved {detector} as {options.out}")


def _resample(options: argparse.Namespace) -> None:
    from sare_utils.resampling import resample
    from sare_utils.store import load_run, load_runs
    from sare_utils.voting import outcomes

    chosen = Settings(n=options.n, device=options.device, batch_size=options.batch_size)
    run, labelled = load_run(options.run), load_runs(options.labelled)
    for name, rows in outcomes(resample(run, labelled, options.n, chosen.device, chosen.batch_size)).items():
        print(f"{name}: {rows['right'].mean():.1%} right, for {rows['tokens'].mean():.0f} tokens a question")


def _book(options: argparse.Namespace) -> None:
    from sare_utils.store import load_runs

    _finish(load_runs(options.folders or [RECORDED]), options, *_prepare(options))


def _finish(runs: Sequence["Run"], options: argparse.Namespace, analysis: Analysis, out: Path) -> None:
    from sare_utils import book

    for run in runs:
        print(f"{run.label}: {_tally(run)}.\n  Stored in {run.path}", flush=True)
    if not options.no_book:
        print(f"Open {book.build(runs, out, analysis)}")


def _tally(run: "Run") -> str:
    traces, known = run.traces, run.traces["correct"].dropna()
    counts = {
        "not graded": len(traces) - len(known),
        "with no final answer": (~traces["parsed"]).sum(),
        "not measured": (traces["unmeasured"] != "").sum(),
    }
    parts = [f"{len(traces)} traces", *([f"{known.mean():.0%} right"] if len(known) else [])]
    parts += [f"{count} {what}" for what, count in counts.items() if count]
    return ", ".join([*parts, f"{len(run.steps)} steps"])
