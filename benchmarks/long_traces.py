"""Long traces on a CPU, with random weights: writing them, reading them, and one very long step.

python -m benchmarks.long_traces write --median 1000 --spread 0.7 --limit 8000 --cache-gb 1
python -m benchmarks.long_traces read --tokens 750 --tokens 7500
python -m benchmarks.long_traces step --tokens 20000
"""

import argparse
import resource
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sare_utils as sare
from benchmarks import synthetic
from benchmarks.common import report, timed
from sare_utils.model import hardware


def write(options, scratch):
    model, tokenizer = synthetic.model_and_tokenizer("small", "cpu", getattr(torch, options.dtype))
    model.save_pretrained(scratch / "model")
    tokenizer.save_pretrained(scratch / "model")
    settings = synthetic.write_questions(scratch / "questions.csv", options.n, model.config.vocab_size)
    settings |= {"dtype": options.dtype, "device": "cpu"}
    asked = scratch / "model", str(scratch / "questions.csv")
    sare.ensure_run(*asked, scratch / "warm-up", **settings | {"n": 2, "max_new_tokens": 8})
    with synthetic.drawn_lengths(options.median, options.spread), pytest.MonkeyPatch.context() as patch:
        if options.cache_gb:
            patch.setattr(hardware, "cache_budget", lambda *_: int(options.cache_gb * hardware.GB))
        for limit in options.limit or [8000]:
            seconds, found = timed(
                partial(sare.ensure_run, *asked, scratch, **settings, max_new_tokens=limit)
            )
            lengths = found.traces["n_tokens"]
            sizes = {"limit": limit, "median": lengths.median(), "longest": int(lengths.max())}
            yield sizes | {"seconds": seconds, "tokens/s": lengths.sum() / seconds}


def random_trace(tokens, step_tokens, vocabulary):
    ids = np.random.default_rng(0).integers(synthetic.FIRST_WORD, vocabulary, tokens)
    ids[step_tokens - 1 :: step_tokens] = synthetic.PARAGRAPH_BREAK
    return ids.tolist()


def measure(lm, ids):
    return sare.measure(lm, pd.DataFrame([{"prompt": "Q", "response": lm.decode(ids), "token_ids": ids}]))


@torch.inference_mode()
def read(options, scratch):
    model, tokenizer = synthetic.model_and_tokenizer(options.shape, "cpu", getattr(torch, options.dtype))
    lm = sare.load_model(model, tokenizer)
    measure(lm, random_trace(50, synthetic.STEP_TOKENS, lm.vocabulary))
    for tokens in options.tokens or [750, 7500]:
        ids, repeats = (
            random_trace(tokens, synthetic.STEP_TOKENS, lm.vocabulary),
            range(max(1, 3000 // tokens)),
        )
        bare = min(timed(model, torch.tensor([[5, *ids]]))[0] for _ in repeats)
        ours = min(timed(measure, lm, ids)[0] for _ in repeats)
        yield {"tokens": tokens, "bare pass": bare, "ours": ours, "x bare": ours / bare}


def step(options, scratch):
    lm = sare.load_model(*synthetic.model_and_tokenizer("tiny", "cpu", torch.float32))
    for tokens in options.tokens or [20_000]:
        seconds, result = timed(measure, lm, random_trace(tokens, tokens + 1, lm.vocabulary))
        assert result.steps["n_tokens"].tolist() == [tokens]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / hardware.GB
        yield {"tokens": tokens, "seconds": seconds, "peak GB": peak}


def main(arguments=None):
    jobs = {job.__name__: job for job in (write, read, step)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--n", type=int, default=32)
    parser.add_argument("--median", type=int, default=1000, help="of the answers' lengths")
    parser.add_argument("--spread", type=float, default=0.7, help="of their logarithms")
    parser.add_argument("--limit", type=int, action="append")
    parser.add_argument("--cache-gb", type=float, help="in place of the engine's own choice")
    parser.add_argument("--tokens", type=int, action="append")
    parser.add_argument("--shape", default="small", choices=[*synthetic.SHAPES, "small", "tiny"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--out", default="output/speed")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(jobs[options.job](options, Path(scratch)))
    report(f"long-traces-{options.job}", rows, {"dtype": options.dtype}, options.out)


if __name__ == "__main__":
    main()
