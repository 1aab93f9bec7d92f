"""What the benchmarks share: the clock, the hardware's limit, and the report."""

import json
import platform
import time
from pathlib import Path

import pandas as pd
import torch
import transformers

from sare_utils.locations import RECORDED
from sare_utils.model import hardware
from sare_utils.model.measurement import split_response
from sare_utils.store.run import load_runs


def main_run(dataset, model="HuggingFaceTB/SmolLM2-1.7B-Instruct", folder=RECORDED):
    """Of the `model`'s runs on a `dataset`, the one with most questions. Others have samples or thinking."""
    runs = [run for run in load_runs([folder]) if (run.model, run.dataset) == (model, dataset)]
    return max(runs, key=lambda run: run.traces["problem_id"].nunique())


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work, *arguments):
    began = now()
    result = work(*arguments)
    return now() - began, result


def matrix_rate(device, dtype):
    """FLOP/s: the best of several large products."""
    size = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    return max(2 * size**3 / timed(torch.nn.functional.linear, a, b)[0] for _ in range(30))


def limit_seconds(model, unshared_tokens, response_tokens):
    """One pass of the matrix products alone. Only a response's tokens need logits."""
    blocks = sum(m.weight.numel() for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))
    head = model.get_output_embeddings().weight.numel()
    one_pass = 2 * (blocks * unshared_tokens + head * response_tokens)
    return one_pass / matrix_rate(model.device, model.dtype)


def tokens_and_steps(lm, traces):
    """Each trace as stock takes it: the prompt's ids, the response's, and each step's indices."""
    found = []
    for row in traces.itertuples():
        ids, mode = row.token_ids.tolist(), row.step_mode
        spans = split_response(lm, ids, mode).alignment.spans
        steps = [list(range(span.first_token, span.end_token)) for span in spans if span.n_tokens > 1]
        found.append((lm.encode_prompt(row.prompt), ids, steps or [[0, 0]]))
    return found


def print_table(rows, digits=2):
    print(
        pd.DataFrame(rows).to_string(index=False, na_rep="", float_format=f"{{:.{digits}f}}".format),
        flush=True,
    )


def report(name, rows, facts, out):
    """Print the rows as a table, and write them with the facts as JSON."""
    facts = facts | {
        "hardware": f"{hardware.describe(hardware.choose_device(None))}, {platform.machine()}",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print("\n".join(f"{key}: {value}" for key, value in facts.items()))
    print_table(rows)
    file = Path(out) / f"{name}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(facts | {"rows": rows}, indent=2) + "\n")
    print(f"Wrote {file}\n", flush=True)
