"""Samples, thinking and added energies, on few and many questions. The model is tiny, so our own costs show.

python -m benchmarks.interfaces --n 24
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

import sare_utils as sare
from benchmarks import synthetic
from benchmarks.common import report, timed


def cosine(H):
    return (1 - torch.cosine_similarity(H[:-1], H[1:], dim=-1)).mean(1).sum()


def timings(lm, n, scratch):
    settings = synthetic.write_questions(scratch / f"{n}.csv", n, lm.vocabulary)
    run = partial(sare.ensure_run, lm, str(scratch / f"{n}.csv"), **settings)

    def row(name, work):
        seconds, result = timed(work)
        tokens = int(result.traces["n_tokens"].sum())
        return {"work": name, "questions": n, "seconds": seconds, "tokens/s": tokens / seconds}

    with synthetic.drawn_lengths(median=170, spread=0.5):
        yield row("a run", partial(run, scratch / "one"))
        yield row("samples=8", partial(run, scratch / "eight", samples=8))
    with synthetic.drawn_lengths(median=1000, spread=0.7):
        yield row("think=True", partial(run, scratch / "thinking", think=True))
    yield row("add_energies", partial(sare.add_energies, run(scratch / "one"), {"cosine": cosine}, lm=lm))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=24, help="and ten times as many")
    parser.add_argument("--out", default="output/speed")
    options = parser.parse_args(arguments)
    lm = sare.load_model(*synthetic.model_and_tokenizer("tiny", "cpu", torch.float32))
    sare.generate(lm, sare.load_problems(n=1), max_new_tokens=4, retries=0)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for n in (options.n, 10 * options.n) for row in timings(lm, n, Path(scratch))]
    report("interfaces", rows, {}, options.out)


if __name__ == "__main__":
    main()
