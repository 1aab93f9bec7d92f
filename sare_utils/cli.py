"""The `sare` command."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from sare_utils.errors import SareError
from sare_utils.locations import SOURCES, output_dir
from sare_utils.settings import (
    DEFAULT_DATASET,
    DEFAULT_MODEL,
    PAPER_DATASETS,
    PAPER_MODELS,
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
    run.add_argument("--no-book", action="store_true", help="store the runs and stop")
    _add_settings(run, Settings)

    about = "build the book from stored runs, with no model and no network"
    book = commands.add_parser("book", help=about, description=about, allow_abbrev=False)
    book.set_defaults(command=_book)
    book.add_argument("folders", nargs="*", metavar="RUNS_DIR", help="where to look (the recorded runs)")

    for command in (run, book):
        command.add_argument("--out", metavar="DIR", help="where runs, book, tables and figures go (output)")
        _add_settings(command, Analysis)
    return parser


def _add_settings(parser: argparse.ArgumentParser, settings: type) -> None:
    for setting in fields(settings):
        flag, kind, about = (
            f"--{setting.name.replace('_', '-')}",
            setting.metadata["kind"],
            setting.metadata["about"],
        )
        if kind is bool:
            parser.add_argument(flag, action="store_true", help=about)
        else:
            about += "" if setting.default is None else f" ({setting.default})"
            flags = dict.fromkeys([flag, flag.lower()])
            convert = json_object if kind is dict else kind
            parser.add_argument(
                *flags, type=convert, default=setting.default, metavar=kind.__name__.upper(), help=about
            )


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def _values(options: argparse.Namespace, settings: type) -> dict[str, Any]:
    return {setting.name: getattr(options, setting.name) for setting in fields(settings)}


def _run(options: argparse.Namespace) -> None:
    from sare_utils import book
    from sare_utils.latest import run_and_remember

    analysis, out = Analysis(**_values(options, Analysis)), output_dir(options.out)
    if not options.no_book:
        book.require_free(out)
    models, datasets = options.model or [DEFAULT_MODEL], options.dataset or [DEFAULT_DATASET]
    if options.paper:
        # Named models replace the paper's, and NAME=FILE replaces that benchmark's download.
        given = {dataset.partition("=")[0].lower(): dataset for dataset in options.dataset or []}
        models = options.model or list(PAPER_MODELS)
        datasets = list(({name: name for name in PAPER_DATASETS} | given).values())
    runs = run_and_remember(models, datasets, out, **_values(options, Settings))
    _finish(runs, options, None if options.no_book else analysis)


def _book(options: argparse.Namespace) -> None:
    from sare_utils.store import find_runs, load_run

    runs = [load_run(path) for path in find_runs(options.folders or [SOURCES / "data"])]
    _finish(runs, options, Analysis(**_values(options, Analysis)))


def _finish(runs: Sequence["Run"], options: argparse.Namespace, analysis: Analysis | None) -> None:
    from sare_utils import book

    for run in runs:
        traces = run.traces
        print(
            f"{run.label}: {len(traces)} traces, {traces['correct'].mean():.0%} right, "
            f"{(~traces['parsed']).sum()} with no final answer, {len(run.steps)} steps.\n"
            f"  Stored in {run.path}",
            flush=True,
        )
    if analysis:
        print(f"Open {book.build(runs, output_dir(options.out), analysis)}")
