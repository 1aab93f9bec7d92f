"""Tiny random-weight models, and a tokenizer that needs no download."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from sare_utils.text import prompts

WINDOW, LONGROPE_THRESHOLD = 24, 64
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ opening }}\n{% endif %}"
)


@cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", "<s>", "</s>", "<end>"]
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, special_tokens=special)
    backend.train_from_iterator(
        [prompts.template(k, "one-shot") for k in ("number", "text", "choice")], trainer
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def tokenizer(template=TEMPLATE):
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend()), chat_template=template, **special
    )


def config(name, **changes):
    ids = {
        "vocab_size": 500,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "initializer_range": 0.15,
    }
    base = ids | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
    base |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096} | changes
    if name == "gpt2":
        return transformers.GPT2Config(**ids | {"n_embd": 64, "n_layer": 3, "n_head": 4} | changes)
    if name == "phi3":
        threshold = {"original_max_position_embeddings": LONGROPE_THRESHOLD}
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **threshold}
        rope |= {"short_factor": [1.0] * 6, "long_factor": [1.5, 2.0, 3.0, 4.0, 6.0, 8.0]}
        return transformers.Phi3Config(**base, **threshold, rope_parameters=rope)
    if name == "gemma3":
        kinds = ["sliding_attention", "full_attention"] * 2
        text = base | {
            "head_dim": 16,
            "sliding_window": WINDOW,
            "layer_types": kinds,
            "query_pre_attn_scalar": 24,
        }
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
        }
        vision |= {"image_size": 28, "patch_size": 14}
        return transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, eos_token_id=2
        )
    particular = {
        "mistral": {"sliding_window": WINDOW},
        "smollm3": {"no_rope_layer_interval": 2},
        "qwen3": {"head_dim": 16},
        "gemma2": {"head_dim": 16, "sliding_window": WINDOW, "final_logit_softcapping": 3.0},
        "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    }
    return transformers.AutoConfig.for_model(name, **base | particular.get(name, {}))


def model(name, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    built = transformers.AutoModelForCausalLM.from_config(config(name, **changes), dtype=dtype).eval()
    for key, weight in built.named_parameters():
        if "norm" in key or "ln_" in key:  # a plain norm would barely change CKA, and so hide a wrong layer
            weight.data += 0.3 * torch.randn_like(weight)
    return built


def save(name, folder, **changes):
    model(name, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
