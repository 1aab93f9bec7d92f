"""`sare score` on ten times the traces. The model is tiny and random, so the time is all our own.

python -m benchmarks.scoring traces.jsonl --n 2000
"""

import argparse
import json
import tempfile
from itertools import cycle, islice
from pathlib import Path

import sare_utils as sare
from benchmarks.common import report
from benchmarks.waits import command
from sare_utils.store.run import find_runs
from tests.support import tiny


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="its traces are repeated up to the size needed")
    parser.add_argument("--n", type=int, default=2000)
    parser.add_argument("--out", default="output/speed")
    options = parser.parse_args(arguments)

    given = sare.load_traces(options.file)[["question", "response", "gold"]].to_dict("records")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save("llama", Path(scratch) / "tiny")
        for n in (1, options.n, 10 * options.n):
            file, out = Path(scratch) / f"{n}.jsonl", Path(scratch) / str(n)
            file.write_text("".join(json.dumps(row) + "\n" for row in islice(cycle(given), n)))
            score = ["-m", "sare_utils", "score", file, "--model", model, "--out", out, "--no-book"]
            timed = command(f"sare score, {n} traces", *score)
            run = sare.load_run(*find_runs([out]))
            held = sum(table.memory_usage(deep=True).sum() for table in (run.traces, run.steps))
            rows.append(timed | {"tables GB": held / 1e9})
        rows.append(command("the same again", *score) | {"tables GB": held / 1e9})
    report("scoring", rows, {"file": Path(options.file).name}, options.out)


if __name__ == "__main__":
    main()
