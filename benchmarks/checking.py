"""`Detector.check` with a loaded model, beside a bare forward pass, and against `sare score --detector`.

    python -m benchmarks.checking --dataset gsm8k

Times are CPU seconds. The bare pass reads one trace's prompt and response with the same packed weights, and
computes only the response's logits. The traces are the model's recorded ones.
"""

import argparse
import tempfile
import time

import numpy as np
import torch

import sare_utils as sare
from benchmarks.common import main_run, report
from sare_utils.inputs.problems import read_dataset
from sare_utils.locations import RECORDED


def cpu_seconds(work, *arguments):
    began = time.process_time()
    result = work(*arguments)
    return time.process_time() - began, result


def recorded_traces(model, dataset, runs=RECORDED):
    """The `model`'s main run on a `dataset`, as `NAME` or `NAME=FILE`, with its questions put back."""
    name, problems = read_dataset(dataset, sare.Settings())
    run = main_run(name, model, runs)
    traces = run.traces[run.traces["parsed"]].rename(columns={"correct": "is_correct"})
    return traces[["problem_id", "response", "is_correct"]].merge(problems, on="problem_id")


@torch.inference_mode()
def bare_pass(lm, trace):
    ids = lm.encode_prompt(trace.prompt + trace.response)
    lm.model(input_ids=torch.tensor([ids]), use_cache=False, logits_to_keep=len(lm.encode(trace.response)))
    return len(ids)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--detector", help="by default the model's ready-made one")
    parser.add_argument("--dataset", default="gsm8k", metavar="NAME|NAME=FILE")
    parser.add_argument("--runs", default=RECORDED, help="where the model's run on that dataset is")
    parser.add_argument("--n", type=int, default=8)
    parser.add_argument("--out", default="output/speed")
    options = parser.parse_args(arguments)

    given = recorded_traces(options.model, options.dataset, options.runs)[["question", "response"]][
        : options.n
    ]
    lm = sare.load_model(options.model, device="cpu")
    loading, detector = cpu_seconds(sare.load_detector, options.detector or options.model)
    traces = list(detector.with_prompts(given).itertuples())
    first, _ = cpu_seconds(detector.check, lm, traces[0].question, traces[0].response)
    bare_pass(lm, traces[0])
    # In turns, so that a busy machine slows both alike.
    turns = [
        (cpu_seconds(bare_pass, lm, each), cpu_seconds(detector.check, lm, each.question, each.response))
        for each in traces
    ]
    bare, alone = np.array([(passed[0], checked[0]) for passed, checked in turns]).T
    together, listed = cpu_seconds(detector.check, lm, given["question"], given["response"])
    many = listed.table["p_wrong"]
    with tempfile.TemporaryDirectory() as scratch:
        scored = sare.score(given, lm, scratch, detector=detector).traces["p_wrong"]
    singly = np.array([checked[1].p_wrong for _, checked in turns], float)

    rows = [
        {"check": "the first call", "seconds": first, "bare": bare[0]},
        {"check": "one trace a call, on average", "seconds": alone.mean(), "bare": bare.mean()},
        {"check": f"{len(traces)} traces in one call", "seconds": together, "bare": bare.sum()},
    ]
    facts = {
        "model": repr(lm),
        "tokens a trace, with its prompt": round(np.mean([passed[1] for passed, _ in turns])),
        "seconds to load the detector": round(loading, 2),
        "worst ratio for one trace": round((alone / bare).max(), 2),
        "traces scored": int(scored.count()),
        "largest gap in p_wrong from `sare score`, all in one call": float((many - scored).abs().max()),
        "and one a call": float((singly - scored).abs().max()),
    }
    report("checking", [row | {"ratio": row["seconds"] / row["bare"]} for row in rows], facts, options.out)


if __name__ == "__main__":
    main()
