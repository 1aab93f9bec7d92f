"""Generate and measure with a real model: literal, best stock, ours, and the hardware's limit.

python -m benchmarks.cpu --dataset gsm8k=gsm8k.jsonl --n 192
"""

import argparse
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

import sare_utils as sare
from benchmarks import stock
from benchmarks.common import report, timed, tokens_and_steps
from sare_utils.inputs import hub
from sare_utils.settings import DEFAULT_MODEL


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dataset", default="gsm8k")
    parser.add_argument("--n", type=int, default=192)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--stock-questions", type=int, help="run stock on so many, and scale up (all)")
    parser.add_argument("--stock", nargs=2, metavar=("METHOD", "ROWS"), help="skip the search for the best")
    parser.add_argument("--measure-traces", type=int, default=32, help="for measuring alone")
    parser.add_argument("--out", default="output/speed")
    options = parser.parse_args(arguments)

    folder, _ = hub.fetch_model(hub.model_name(options.model))
    settings = {"n": options.n, "retries": 0, "max_new_tokens": options.max_new_tokens, "device": "cpu"}
    # Ours starts cold, as `sare run` does: loading, packing, compiling, the self-check and saving all count.
    with tempfile.TemporaryDirectory() as out:
        ours, run = timed(lambda: sare.ensure_run(options.model, options.dataset, out, **settings))

    lm, written = sare.load_model(options.model, device="cpu"), run.traces.query("n_steps > 0")
    traces = tokens_and_steps(lm, written)
    sare.measure(lm, written[:1])
    alone, _ = timed(sare.measure, lm, written[: options.measure_traces])
    dtype = lm.dtype
    del lm

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    rows = stock.compare(model, traces, {"ours": ours}, options.stock_questions, options.stock)
    rows += stock.compare_measuring(model, traces[: options.measure_traces], alone)
    facts = {
        "run": run.label,
        "questions": len(traces),
        "tokens": int(written["n_tokens"].sum()),
        "dtype": str(dtype),
    }
    report(
        f"cpu-{Path(options.model).name}-{run.path.name.split('-')[0]}-{options.n}", rows, facts, options.out
    )


if __name__ == "__main__":
    main()
