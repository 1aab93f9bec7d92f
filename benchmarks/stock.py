"""The pipelines that ours is measured against, made from stock transformers.

Each samples freely, but stops every answer at the length that ours had, so all write the same number
of tokens. None is told a length in advance, so none can sort by it when generating.
"""

import numpy as np
import torch
import transformers

from benchmarks.common import limit_seconds, now, timed
from sare_utils.model import geometry
from sare_utils.model.engine.kv_cache import common_start
from tests.support import oracle

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0, "pad_token_id": 0}


def in_batches(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def generate(model, prompts, lengths, cache):
    """One padded batch. Returns when each token came, counted from the start."""
    width, began, ticks = max(map(len, prompts)), now(), []
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)

    def tick(_, scores):
        ticks.append(now() - began)
        return scores

    most = max(lengths)  # a batch runs until its longest answer ends
    limits = {"min_new_tokens": most, "max_new_tokens": most}
    model.generate(
        ids, attention_mask=mask, logits_processor=[tick], cache_implementation=cache, **limits, **SAMPLING
    )
    return ticks


def generate_continuously(model, prompts, lengths, rows):
    """The library's continuous batching, which refills rows and shares prefixes. Returns the same."""
    pages = rows * (2 + (max(map(len, prompts)) + max(lengths)) // 256)
    on_cpu = {"num_blocks": 2 * pages, "max_batch_tokens": 512} if model.device.type == "cpu" else {}
    batching = transformers.ContinuousBatchingConfig(max_requests_per_batch=rows, **on_cpu)
    config = transformers.GenerationConfig(max_new_tokens=max(lengths), eos_token_id=-1, **SAMPLING)
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:
        began = now()
        for prompt, length in zip(prompts, lengths, strict=True):
            manager.add_request(prompt, max_new_tokens=length, record_timestamps=True)
        results = [manager.get_result(timeout=3600) for _ in prompts]
    assert sorted(len(result.generated_tokens) for result in results) == sorted(lengths)
    return [stamp - began for stamp in results[-1].timestamps]  # so setting up its cache is not counted


def work(lengths, method, rows):
    """Decoding steps times rows, padding included."""
    if method == "continuous":
        return sum(lengths)
    return sum(len(batch) * max(batch) for batch in in_batches(lengths, rows))


def choose(model, traces):
    """The quickest way to generate, predicted from a few steps of each at the answers' halfway point."""
    lengths, predicted = [len(response) for _, response, _ in traces], {}
    prompts = [prompt for prompt, _, _ in traces]
    half = int(np.mean(lengths)) // 2
    halfway = [prompt + (response * half)[:half] for prompt, response, _ in traces]

    def probe(method, rows):
        try:
            for _ in range(1 + (model.device.type == "cuda")):  # compilation is left out, in its favour
                if method == "continuous":
                    ticks = generate_continuously(model, halfway[:rows], [16] * rows, rows)
                else:
                    ticks = generate(model, halfway[:rows], [8], method)
        except Exception as error:
            print(f"{method} at {rows} rows failed: {type(error).__name__}: {str(error)[:200]}")
            predicted[method, rows] = float("inf")
        else:
            prefill = ticks[0] * sum(map(len, prompts)) / sum(map(len, halfway[:rows]))
            predicted[method, rows] = prefill + np.median(np.diff(ticks)) / rows * work(lengths, method, rows)
        return predicted[method, rows]

    def climb(method):
        rows = min(len(traces), 50 if model.device.type == "cuda" else 4)
        best = probe(method, rows)
        while 2 * rows <= len(traces) and (seconds := probe(method, 2 * rows)) < best:
            rows, best = 2 * rows, seconds
        return rows

    generate(model, [prompts[0][:32]], [2], "dynamic")
    probe("static", climb("dynamic"))
    climb("continuous")
    print("Predicted seconds:", {f"{m} {rows}": round(float(s), 1) for (m, rows), s in predicted.items()})
    return min(predicted, key=predicted.get)


def seconds_generating(model, traces, method, rows):
    prompts, lengths = [prompt for prompt, _, _ in traces], [len(response) for _, response, _ in traces]
    if method == "continuous":
        return generate_continuously(model, prompts, lengths, rows)[-1]
    batches = zip(in_batches(prompts, rows), in_batches(lengths, rows), strict=True)
    return sum(generate(model, *batch, method)[-1] for batch in batches)


def padded(sequences, device):
    width = max(map(len, sequences))
    return torch.tensor([ids + [0] * (width - len(ids)) for ids in sequences], device=device)


@torch.inference_mode()
def measure_all(model, traces, rows):
    """Batched `output_hidden_states`, sorted by length, with each step's layers in one product."""
    projection = torch.from_numpy(geometry.projection(model.config.get_text_config().hidden_size))
    projection, results = projection.float().to(model.device), []
    for batch in in_batches(sorted(traces, key=lambda trace: len(trace[0]) + len(trace[1])), rows):
        ids = padded([prompt + response for prompt, response, _ in batch], model.device)
        skipped = min(len(prompt) for prompt, _, _ in batch) - 1
        output = model(ids, output_hidden_states=True, use_cache=False, logits_to_keep=ids.shape[1] - skipped)
        for row, (prompt, response, steps) in enumerate(batch):
            log_p = output.logits[row, len(prompt) - 1 - skipped :][: len(response)].float().log_softmax(-1)
            results += [log_p[range(len(response)), response], (log_p.exp() * log_p).sum(-1), log_p.mean(-1)]
            states = torch.stack([layer[row, len(prompt) :] for layer in output.hidden_states[1:]]).float()
            covariances = []
            for tokens in steps:
                h = states[:, tokens[0] : tokens[-1] + 1]
                centred = h - h.mean(1, keepdim=True)
                grams = (centred @ centred.mT).flatten(1)
                results.append(1 - torch.cosine_similarity(grams[:-1], grams[1:]))
                covariances.append((projected := h[-1] @ projection).T @ projected)
            results.append(torch.linalg.eigvalsh(torch.stack(covariances).cumsum(0)))
    return results


def literal(model, traces):
    """The paper done the obvious way: one question, and then one CKA, at a time."""
    projection = geometry.projection(model.config.get_text_config().hidden_size)
    for prompt, response, steps in traces:
        generate(model, [prompt], [len(response)], "dynamic")
        oracle.measure(model, prompt, response, steps, projection)


def unshared(traces):
    shared = len(common_start([prompt for prompt, _, _ in traces]))
    return [prompt[shared:] + response for prompt, response, _ in traces]


@torch.inference_mode()
def bare_forward(model, traces, rows):
    """A forward pass with logits over the unshared tokens, and nothing else."""
    for batch in in_batches(sorted(unshared(traces), key=len), rows):
        model(padded(batch, model.device), use_cache=False)


def compare(model, traces, ours, stock_questions, known_best=None):
    """The table's rows. `traces` are (prompt, response, steps), and `ours` gives our seconds by name."""

    def tokens(some):
        return sum(len(response) for _, response, _ in some)

    some, lengths = traces[:stock_questions], [len(response) for _, response, _ in traces]
    method, rows = (known_best[0], int(known_best[1])) if known_best else choose(model, traces)
    scale = work(lengths, method, rows) / work(lengths[: len(some)], method, rows)
    generating = seconds_generating(model, some, method, rows) * scale
    sizes = (8, 32) if model.device.type == "cuda" else (1, 4)
    few = some[: sizes[-1]]
    size = min(sizes, key=lambda size: timed(measure_all, model, few, size)[0])
    read = [sum(len(prompt) + len(response) for prompt, response, _ in each) for each in (traces, some)]
    measuring = timed(measure_all, model, some, size)[0] * read[0] / read[1]
    typical = sorted(traces, key=lambda trace: len(trace[1]))[len(traces) // 2 :][:1]
    seconds = {
        "literal (scaled from 1)": timed(literal, model, typical)[0] * tokens(traces) / tokens(typical),
        f"best stock ({method}, {rows} rows; run on {len(some)})": generating + measuring,
        "  of which generating": generating,
        **ours,
        "limit": limit_seconds(model, sum(map(len, unshared(traces))), tokens(traces)),
    }
    return [
        {
            "pipeline": name,
            "seconds": s,
            "tokens/s": tokens(traces) / s,
            "x stock": (generating + measuring) / s,
        }
        for name, s in seconds.items()
    ]


def compare_measuring(model, traces, our_seconds):
    sizes = (16, 64) if model.device.type == "cuda" else (1, 4)
    bare = min(timed(bare_forward, model, traces, size)[0] for size in sizes)
    return [
        {"pipeline": f"bare forward pass, {len(traces)} traces", "seconds": bare},
        {"pipeline": "ours, measuring those alone", "seconds": our_seconds, "x bare": our_seconds / bare},
    ]
