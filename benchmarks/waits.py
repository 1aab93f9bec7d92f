"""Whole commands: ten times the questions, and peak memory. Or loading, analysis and the book.

python -m benchmarks.waits --dataset gsm8k=gsm8k.jsonl --n 96
python -m benchmarks.waits --recorded
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jupytext
import psutil

from benchmarks.common import report
from sare_utils.locations import RECORDED, SOURCES
from sare_utils.settings import DEFAULT_MODEL
from sare_utils.store.run import load_runs

LOAD = "import sys, sare_utils as sare; run = sare.load_run(sys.argv[1], 800)"
ANALYSE = f"""{LOAD}
steps = sare.find_states(run.steps.dropna(subset="energy"))
sare.transition_matrix(steps), sare.energy_velocities(steps), sare.trace_features(steps)
sare.detect(sare.Cases(run.traces, run.steps)).table(), sare.as_published(run.traces, run.steps)"""


def command(name, *arguments):
    """Seconds and peak resident memory of a fresh Python process, imports included."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == 0, name
    return {"command": name, "seconds": time.perf_counter() - began, "peak GB": peak / 1e9}


def on_recorded_runs(scratch):
    Path(scratch).mkdir(exist_ok=True)
    first, chapter = load_runs([RECORDED])[0].path, Path(scratch) / "chapter.ipynb"
    jupytext.write(jupytext.read(SOURCES / "notebooks/05_detection.py"), chapter)
    papermill = [
        "-m",
        "papermill",
        chapter,
        chapter,
        "--log-level",
        "ERROR",
        "-p",
        "out",
        scratch,
        "-p",
        "K",
        5,
    ]
    return [
        command("sare --help", "-m", "sare_utils", "--help"),
        command("load 800 traces", "-c", LOAD, first),
        command("load and analyse them", "-c", ANALYSE, first),
        command("chapter 5 on one dataset", *papermill, "-p", "datasets", "csqa"),
        command("sare book", "-m", "sare_utils", "book", "--out", scratch),
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dataset", default="gsm8k")
    parser.add_argument("--n", type=int, default=96)
    parser.add_argument("--memory-only", action="store_true", help="only the first run, of n questions")
    parser.add_argument("--recorded", action="store_true", help="only what needs no model")
    parser.add_argument("--keep", help="an empty folder, to keep the larger run or the book in")
    parser.add_argument("--out", default="output/speed")
    options = parser.parse_args(arguments)

    if options.recorded:
        with tempfile.TemporaryDirectory() as scratch:
            report("waits-recorded", on_recorded_runs(options.keep or scratch), {}, options.out)
        return
    run = ["-m", "sare_utils", "run", "--model", options.model, "--dataset", options.dataset, "--no-book"]
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch) / "small", options.keep or Path(scratch) / "large"
        rows = [command(f"sare run --n {options.n}", *run, "--n", options.n, "--out", small)]
        if not options.memory_only:
            many = [*run, "--n", 10 * options.n, "--out", large]
            rows += [command(f"sare run --n {10 * options.n}", *many), command("the same again", *many)]
    facts = {"model": options.model, "dataset": options.dataset.partition("=")[0]}
    report(f"waits-{Path(options.model).name}", rows, facts, options.out)


if __name__ == "__main__":
    main()
