"""LoRA adapters. They stay unmerged, as peft runs them: merging in bfloat16 would lose small updates."""

import warnings
from pathlib import Path
from typing import Any

from sare_utils.errors import SareError


def require_plain_lora(config: Any, name: str) -> None:
    """Other kinds act outside the model's layers, or on a sequence as a whole, and would be lost unseen."""
    is_unusual = getattr(config, "alora_invocation_tokens", None) or getattr(config, "megatron_config", None)
    if config.peft_type != "LORA" or is_unusual:
        raise SareError(
            f"{name} is not a plain LoRA adapter. If peft can merge it, save what merge_and_unload() gives, "
            "and use that folder."
        )


def read_config(folder: Path, name: str) -> Any:
    """The config of the adapter in a `folder`, if it is one that we can run."""
    try:
        from peft import PeftConfig
    except ImportError as error:
        raise SareError(f"{name} is an adapter, which needs peft: pip install peft") from error
    config = PeftConfig.from_pretrained(str(folder))
    require_plain_lora(config, name)
    config.inference_mode = True
    return config


def with_adapter(model: Any, folder: Path, config: Any, vocabulary: int) -> Any:
    """`model`, which is changed, with the adapter in its layers. Its tokenizer has `vocabulary` tokens."""
    from peft import PeftModel

    if vocabulary > model.get_input_embeddings().num_embeddings:  # the adapter was trained with added tokens
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted = PeftModel.from_pretrained(model, folder, config=config, torch_device=str(model.device))
    except (RuntimeError, ValueError, UserWarning) as error:
        cause = " ".join(str(error).split())[:200]
        raise SareError(
            f"The adapter in {folder} does not fit its base model, {config.base_model_name_or_path}: {cause}"
        ) from error
    return adapted.get_base_model()


def without_wrapper(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, with its adapters in place. Any other model as it is."""
    if not type(model).__module__.startswith("peft."):
        return model
    for name in model.active_adapters:
        require_plain_lora(model.peft_config[name], f"The adapter {name!r}")
    return model.base_model.model


def adapter_state(model: Any) -> list[Any]:
    """What decides an adapted `model`'s output beside its weights. Empty if it has no adapter."""
    return [
        [layer.active_adapters, layer.disable_adapters, layer.merged_adapters, layer.scaling]
        for layer in model.modules()
        if hasattr(layer, "lora_A")
    ]
