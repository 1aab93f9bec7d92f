"""Random weights in real models' shapes, which write answers of lengths that are drawn beforehand."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.special import ndtri
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from sare_utils.model.engine.sampling import Sampler

STOP, PARAGRAPH_BREAK, FINAL_ANSWER, FIRST_WORD = 2, 3, 4, 128
SHARED_TOKENS, STEP_TOKENS = 160, 36
SHAPES = ("llama", "phi", "gemma", "smollm3")  # the paper's three, and ours


def shape(layers, width, inner, heads, kv_heads, vocabulary):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": STOP,
    }


def config(name):
    if name == "llama":
        return transformers.LlamaConfig(**shape(28, 3072, 8192, 24, 8, 128256))
    if name == "smollm3":
        return transformers.SmolLM3Config(**shape(36, 2048, 11008, 16, 4, 128256))
    if name == "gemma":
        sizes = shape(34, 2560, 10240, 8, 4, 262208)
        return transformers.Gemma3TextConfig(**sizes, head_dim=256, sliding_window=1024)
    if name == "phi":
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
        rope |= {"short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
        rope |= {"original_max_position_embeddings": 4096}
        return transformers.Phi3Config(**shape(32, 3072, 8192, 24, 8, 200064), rope_parameters=rope)
    if name == "small":  # SmolLM2-135M
        return transformers.LlamaConfig(**shape(30, 576, 1536, 9, 3, 49152))
    return transformers.LlamaConfig(**shape(2, 64, 128, 4, 2, 512))


def word(token):
    return " w" + str(token).translate(str.maketrans("0123456789", "abcdefghij"))


def model_and_tokenizer(name, device, dtype):
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config(name), dtype=dtype).eval()
    pieces = [*map(chr, range(FIRST_WORD)), *map(word, range(FIRST_WORD, model.config.vocab_size))]
    pieces[PARAGRAPH_BREAK], pieces[FINAL_ANSWER] = "\n\n", "\nThe final answer is: 1"
    backend = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r" w[a-j]+|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def write_questions(file, n, vocabulary):
    """Questions of about 60 tokens. Gives the settings of a run on them, with shared instructions."""
    rng = np.random.default_rng(0)

    def words(count):
        return "".join(map(word, rng.integers(FIRST_WORD, vocabulary, count)))

    questions = ["Q" + words(rng.integers(30, 90)) for _ in range(n)]
    pd.DataFrame({"question": questions, "answer": 1}).to_csv(file, index=False)
    return {"n": n, "prompt": words(SHARED_TOKENS) + "{question}", "retries": 0, "steps": "paragraphs"}


@contextmanager
def drawn_lengths(median, spread):
    """Random weights never stop, so the sampler is overruled. The engine is not told the lengths."""
    sample = Sampler.__call__

    def overruled(sampler, logits, streams, positions):
        lengths = median * np.exp(spread * ndtri((streams % 2**20 + 0.5) / 2**20))
        places = [positions >= lengths, positions + 1 >= lengths, (positions + 1) % STEP_TOKENS == 0]
        forced = np.select(places, [STOP, FINAL_ANSWER, PARAGRAPH_BREAK])
        forced = torch.from_numpy(forced).to(logits.device, non_blocking=True)
        return forced.where(forced > 0, sample(sampler, logits, streams, positions).clamp(min=FIRST_WORD))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "__call__", overruled)
        yield
