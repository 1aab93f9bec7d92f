"""The same comparison on a GPU, with random weights in the shapes of the paper's three models.

python -m benchmarks.gpu

It needs only torch, transformers, numpy and pandas, and no network. Random weights never stop by
themselves, so answer lengths are drawn beforehand. The outputs are checked against the stock model.
"""

import argparse
from collections import deque

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import sare_utils as sare
from benchmarks import stock
from benchmarks.common import report, timed
from sare_utils.model import engine, geometry, hardware
from sare_utils.model.engine.jobs import Decoding, Request, Transcript
from sare_utils.model.engine.sampling import Sampler
from sare_utils.model.meter import Meter, Rows
from sare_utils.text.steps import Alignment, Span
from tests.support import oracle

SHARED_TOKENS, STEP_TOKENS, STOP = 160, 36, 2


def shape(layers, width, inner, heads, kv_heads, vocabulary):
    return {
        "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary,
        "max_position_embeddings": 131072, "tie_word_embeddings": True,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip


def config(name):
    if name == "llama":
        return transformers.LlamaConfig(**shape(28, 3072, 8192, 24, 8, 128256))
    if name == "gemma":
        return transformers.Gemma3TextConfig(
            **shape(34, 2560, 10240, 8, 4, 262208), head_dim=256, sliding_window=1024
        )
    if name == "phi":
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
        rope |= {
            "short_factor": [1.0] * 48,
            "long_factor": [4.0] * 48,
            "original_max_position_embeddings": 4096,
        }
        return transformers.Phi3Config(**shape(32, 3072, 8192, 24, 8, 200064), rope_parameters=rope)
    return transformers.LlamaConfig(**shape(2, 64, 128, 4, 2, 512))


def number_tokenizer():
    backend = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def draw_requests(n, vocabulary, most):
    """Questions of about 60 tokens after shared instructions, and answers of about 190."""
    rng = np.random.default_rng(0)
    shared = rng.integers(3, vocabulary, SHARED_TOKENS).tolist()
    lengths = rng.lognormal(np.log(170), 0.5, n).astype(int).clip(8, most)
    prompts = [shared + rng.integers(3, vocabulary, rng.integers(30, 90)).tolist() for _ in range(n)]
    return [Request(row, prompt, most, row) for row, prompt in enumerate(prompts)], lengths


def steps_in(response):
    parts = np.array_split(np.arange(len(response)), max(1, len(response) // STEP_TOKENS))
    return [part.tolist() for part in parts]


class Collector:
    def __init__(self, lm):
        self.meter, self.rows = Meter(lm), Rows([], [], [])

    def add(self, transcript, activations):
        spans = [Span(0, 0, step[0], step[-1] + 1) for step in steps_in(transcript.response)]
        self.meter.add({"id": transcript.row}, "", Alignment(spans, "even", None), activations)
        if self.meter.is_full:
            self.take()

    def take(self):
        for whole, part in zip(self.rows, self.meter.take(), strict=True):
            whole += part
        return self.rows


def ours(lm, requests, lengths):
    collector, transcripts, unmeasured = Collector(lm), [], []

    def on_finish(request, response, activations):
        transcripts.append(Transcript(request.row, request.prompt, response))
        if activations is None:
            unmeasured.append(transcripts[-1])
        else:
            collector.add(transcripts[-1], activations)

    def sample(logits, streams, positions):
        """Ends each answer with a stop token, so that the engine does not know its length."""
        ended = torch.from_numpy(positions >= lengths[streams]).to(logits.device)
        return Sampler(0.7, 0.9)(logits, streams, positions).clamp(min=STOP + 1).masked_fill(ended, STOP)

    engine.decode(lm, Decoding(deque(requests), sample, frozenset([STOP]), on_finish, keep_activations=True))
    engine.read(lm, unmeasured, collector.add)
    return sorted(transcripts), collector.take()


def measure_alone(lm, transcripts):
    collector = Collector(lm)
    engine.read(lm, transcripts, collector.add)
    return collector.take()


def worst_gap(model, traces, rows):
    """The largest relative gap to the stock model in energy or log-probability, over the first traces."""
    gaps = []
    for row, (prompt, response, steps) in enumerate(traces[:4]):
        expected = oracle.measure(
            model, prompt, response, steps, geometry.projection(model.config.hidden_size)
        )
        energies = np.array([step["energy"] for step in rows.steps if step["id"] == row])
        logprob = next(trace["mean_logprob"] for trace in rows.traces if trace["id"] == row)
        gaps += [
            *(energies / expected["profiles"].sum(1) - 1),
            logprob / expected["scores"]["mean_logprob"] - 1,
        ]
    return float(np.abs(gaps).max())


def benchmark(name, options):
    device = hardware.choose_device(options.device)
    dtype = torch.bfloat16 if hardware.has_fast_bfloat16(device) else torch.float16
    torch.manual_seed(0)
    with device:
        dtype = dtype if device.type == "cuda" else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config(name), dtype=dtype).eval()
    requests, lengths = draw_requests(options.n, model.config.vocab_size, options.max_new_tokens)
    lm = sare.load_model(model, number_tokenizer())
    cold, _ = timed(ours, lm, requests, lengths)
    warm, (transcripts, measured) = timed(ours, lm, requests, lengths)
    alone, measured_alone = timed(measure_alone, lm, transcripts)
    traces = [(each.prompt, each.response, steps_in(each.response)) for each in transcripts]
    gap = max(worst_gap(model, traces, measured), worst_gap(model, traces, measured_alone))
    assert gap < 0.05, f"{name}: our output is {gap:.1%} from the stock model's"
    facts = {"shape": name, "questions": options.n, "tokens": int(lengths.sum()), "dtype": str(dtype)}
    facts |= {"engine": engine.engine_name(lm), "warm-up seconds": cold - warm, "worst gap to stock": gap}
    print(facts, f"ours: {warm:.1f} s", flush=True)
    rows = stock.compare(model, traces, {"ours, cold": cold, "ours, warm": warm}, options.stock_questions)
    report(f"gpu-{name}", rows + stock.compare_measuring(model, traces, alone), facts, options.out)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=["llama", "phi", "gemma", "tiny"])
    parser.add_argument("--n", type=int, default=800)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--stock-questions", type=int, help="run stock on so many, and scale up (all)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", default="output/speed")
    options = parser.parse_args(arguments)
    for name in options.shape or ["llama", "phi", "gemma"]:
        benchmark(name, options)


if __name__ == "__main__":
    main()
