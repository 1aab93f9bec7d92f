"""Time a whole run on a GPU, with random weights in a real model's shape. It needs no network.

python -m benchmarks.gpu --shape llama --stock-questions 200

A run is `ensure_run` on a loaded model: generating, grading, splitting, measuring and saving.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import sare_utils as sare
from benchmarks import profiling, stock, synthetic
from benchmarks.common import print_table, report, timed, tokens_and_steps
from sare_utils.model import engine, geometry, hardware, loading
from tests.support import oracle


def worst_gap(model, lm, result):
    """The largest relative gap to the float64 oracle in a step's energy or a trace's log-probability."""
    traces, gaps = result.traces[:4], []
    for trace, (prompt, response, steps) in zip(
        traces.itertuples(), tokens_and_steps(lm, traces), strict=True
    ):
        expected = oracle.measure(model, prompt, response, steps, geometry.projection(lm.width))
        energies = result.steps.loc[result.steps["id"] == trace.id, "energy"]
        gaps += [
            *(energies / expected["profiles"].sum(1) - 1),
            trace.mean_logprob / expected["logprobs"].mean() - 1,
        ]
    return float(np.abs(gaps).max())


def leave_free(device, gigabytes):
    """Take all of the card but so much, which the model must then fit into as well."""
    spare = hardware.free_memory(device) + torch.cuda.memory_allocated(device) - int(gigabytes * hardware.GB)
    return torch.empty(max(0, spare), dtype=torch.uint8, device=device)


def benchmark(name, options, scratch):
    device = hardware.choose_device(options.device)
    dtype = (
        getattr(torch, options.dtype)
        if options.dtype
        else loading.default_dtype(synthetic.config(name), device)
    )
    model, tokenizer = synthetic.model_and_tokenizer(name, device, dtype)
    settings = synthetic.write_questions(scratch / "questions.csv", options.n, model.config.vocab_size)
    settings |= {"max_new_tokens": options.max_new_tokens}
    lm = sare.load_model(model, tokenizer)

    def run():
        with synthetic.drawn_lengths(options.median, options.spread):
            return sare.ensure_run(
                lm, str(scratch / "questions.csv"), tempfile.mkdtemp(dir=scratch), **settings
            )

    checking, engine_name = timed(engine.engine_name, lm)
    seconds = {"ours, cold": checking + timed(run)[0]}
    seconds["ours, warm"], result = timed(run)
    if options.free_gb:
        taken = leave_free(device, options.free_gb)
        seconds[f"ours, with {options.free_gb} GB free"] = timed(run)[0]
        del taken
    given = result.traces[["id", "prompt", "response", "token_ids"]]
    alone, read = timed(sare.measure, lm, given, "paragraphs")
    gap = max(worst_gap(model, lm, result), worst_gap(model, lm, read))
    facts = {"shape": name, "dtype": str(dtype), "engine": engine_name, "questions": options.n}
    facts |= {"tokens": int(result.traces["n_tokens"].sum()), "worst gap to the oracle": round(gap, 5)}
    facts |= {"self-check seconds": round(checking, 2)}
    rows = [{"pipeline": name, "seconds": each} for name, each in seconds.items()]
    traces = tokens_and_steps(lm, result.traces)
    if options.stock_questions:
        print_table(rows)
        rows = stock.compare(model, traces, seconds, options.stock_questions, options.stock)
    report(f"gpu-{name}", rows + stock.compare_measuring(model, traces, alone), facts, options.out)
    assert gap < 0.05, f"{name}: our output is {gap:.1%} from the oracle's"
    if options.profile:
        print_table(profiling.seconds_by_stage(run))
    if options.profile and device.type == "cuda":
        print_table(profiling.milliseconds_by_kernel(run))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama", choices=[*synthetic.SHAPES, "small", "tiny"])
    parser.add_argument("--n", type=int, default=800)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--median", type=int, default=170, help="of the answers' lengths")
    parser.add_argument("--spread", type=float, default=0.5, help="of their logarithms")
    parser.add_argument("--free-gb", type=int, help="also time it with only so much of the card")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--stock-questions", type=int, help="run stock on so many, and scale up (none)")
    parser.add_argument("--stock", nargs=2, metavar=("METHOD", "ROWS"), help="skip the search for the best")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype")
    parser.add_argument("--out", default="output/speed")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        benchmark(options.shape, options, Path(scratch))


if __name__ == "__main__":
    main()
