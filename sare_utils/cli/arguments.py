"""The `sare` command's arguments. Reading them loads no library, so that --help is instant."""

import argparse
import json
import logging
import sys
from collections.abc import Collection, Sequence
from dataclasses import fields
from importlib.metadata import version
from typing import Any

from sare_utils.analysis.options import PARAMETERS, Analysis
from sare_utils.errors import SareError
from sare_utils.settings import DEFAULT_MODEL, PAPER_DATASETS, SCORING, Settings

_DETECTOR = "from `sare fit`, or a model that has a ready-made one"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    log, handler = logging.getLogger("sare_utils"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        from sare_utils.cli import commands

        getattr(commands, options.command)(options)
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
    parser.add_argument("--version", action="version", version=f"sare {version('sare-utils')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    run = command("run", "generate and measure traces, then build the book from them")
    _add_cells(run)
    run.add_argument("--share", metavar="DIR", help="also copy the runs here, without the benchmarks' text")
    run.add_argument("--detector", metavar="FILE|ID", help=f"{_DETECTOR}; picks each question's best answer")
    _add_settings(run, Settings)

    score = command("score", "measure traces that you have, then build the book from them")
    score.add_argument("file", metavar="FILE", help="a table, folder or Hub id, or a batch or harness log")
    score.add_argument("--model", required=True, metavar="ID", help="Hub id or folder")
    score.add_argument("--requests", metavar="FILE", help="a batch job's input file")
    score.add_argument("--golds", metavar="FILE", help="a table of golds or verdicts, joined on custom_id")
    score.add_argument("--detector", metavar="FILE|ID", help=f"{_DETECTOR}; gives each trace a p_wrong")
    score.add_argument("--share", metavar="DIR", help="also copy its labelled steps here, as numbers alone")
    _add_settings(score, Settings, SCORING)

    fit = command("fit", "fit a detector of wrong answers on stored runs, and save it")
    fit.add_argument("folders", nargs="+", metavar="RUN_DIR", help="runs of one model, with graded traces")
    fit.add_argument("--out", required=True, metavar="FILE", help="the detector, as JSON")
    fit.add_argument(
        "--labelled", action="append", metavar="RUN_DIR", help="a run that teaches only the first wrong step"
    )

    again = command("resample", "test whether writing a run's traces again from some step mends them")
    again.add_argument("run", metavar="RUN_DIR", help="a run from `sare run`")
    again.add_argument(
        "labelled", nargs="+", metavar="OTHER_DIR", help="runs to train on, one with labelled steps"
    )
    again.add_argument("--n", type=int, default=200, metavar="INT", help="its last questions to use (200)")
    _add_settings(again, Settings, ["device", "batch_size"])

    book = command("book", "build the book from stored runs, with no model and no network")
    book.add_argument("folders", nargs="*", metavar="RUNS_DIR", help="where to look (the recorded runs)")
    book.set_defaults(no_book=False)

    runs = command("runs", "list the stored runs, and what tells them apart")
    runs.add_argument("folders", nargs="*", metavar="RUNS_DIR", help="where to look (the output folder)")
    runs.add_argument("--out", metavar="DIR", help="the output folder (output)")

    copy = command("notebooks", "copy the chapters out, to edit them or to open them in Jupyter")
    copy.add_argument("folder", nargs="?", default="notebooks", metavar="DIR", help="where to (notebooks)")

    _add_cells(command("download", "fetch models and datasets now, for a machine with no network"))

    for each in (run, score):
        each.add_argument("--no-book", action="store_true", help="store the runs and stop")
        each.add_argument(
            "--train-on", action="append", metavar="RUN_DIR", help="what --share's scores learn from"
        )
    for each in (run, score, book):
        each.add_argument("--out", metavar="DIR", help="where runs, book, tables and figures go (output)")
        each.add_argument("--notebooks", metavar="DIR", help="build from your edited chapters")
        each.add_argument("--repository", metavar="URL", help="whence the pages' notebooks install, on Colab")
        each.add_argument("--pdf", action="store_true", help="also print the book, with Chromium or Chrome")
        _add_settings(each, Analysis, PARAMETERS)
    return parser


def _add_cells(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", action="append", metavar="ID", help=f"Hub id or folder; repeatable ({DEFAULT_MODEL})"
    )
    parser.add_argument(
        "--dataset",
        action="append",
        metavar="NAME|NAME=FILE|FILE",
        help=f"{', '.join(PAPER_DATASETS)}, a local copy of one, or your own questions; repeatable (builtin)",
    )
    parser.add_argument("--paper", action="store_true", help="the paper's three models on its six benchmarks")


def _add_settings(parser: argparse.ArgumentParser, of: type, only: Collection[str] = ()) -> None:
    """A setting that is not given stays out of the options, so that an edited notebook's value stands."""
    for setting in fields(of):
        if only and setting.name not in only:
            continue
        flag = f"--{setting.name.replace('_', '-')}"
        kind, about = setting.metadata["kind"], setting.metadata["about"]
        how: dict[str, Any] = {
            "type": json_object if kind is dict else kind,
            "metavar": kind.__name__.upper(),
        }
        if kind is bool:
            how = {"action": "store_true"}
        elif setting.name == "columns":
            flag, how = "--column", {"action": "append", "type": name_and_value, "metavar": "ROLE=NAME"}
        elif setting.name == "slurm":
            how = {"action": "extend", "nargs": "*", "type": name_and_value, "metavar": "OPTION=VALUE"}
        elif setting.default is not None:
            about += f" ({setting.default})"
        flags = dict.fromkeys([flag, flag.lower()])
        parser.add_argument(*flags, dest=setting.name, default=argparse.SUPPRESS, help=about, **how)


def name_and_value(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))
