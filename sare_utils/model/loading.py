"""Load a model from the Hub or a folder, without remote code or pickles."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from sare_utils.errors import SareError
from sare_utils.inputs import hub
from sare_utils.inputs.problems import digest
from sare_utils.model import hardware
from sare_utils.model.language_model import LanguageModel, copy_sharing_weights
from sare_utils.settings import dtype_name


def load_model(
    model: Any,
    tokenizer: Any = None,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | None = None,
    revision: str | None = None,
) -> LanguageModel:
    """Load a Hub id or a folder, or wrap a model and tokenizer that are loaded already.

    `dtype` and `device` default to the fastest safe choice. A loaded model is never cast or moved.
    """
    wanted = dtype and getattr(torch, dtype_name(dtype))
    if not isinstance(model, str | Path):
        return _wrap(model, tokenizer, wanted, device)
    place = hardware.choose_device(None if device == "auto" else device)
    name = hub.model_name(model)
    folder, revision = hub.fetch_model(name, revision)
    spreading = _spreading(folder, place, device)
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        result: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=wanted
            or default_dtype(
                config, place, _checkpoint_bytes(folder)
            ),  # casting later would round RoPE's frequencies
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            **spreading,
        )
        loaded, report = result[0] if spreading else result[0].to(place), result[1]
    except torch.OutOfMemoryError as error:
        raise SareError(f"{name} does not fit on {place}. Choose device auto, or a smaller model.") from error
    except (OSError, ValueError) as error:
        raise SareError(
            f"Cannot load {name}. It must be a causal language model with safetensors weights that "
            f"transformers runs without remote code. transformers says: {str(error).splitlines()[0]}"
        ) from error
    finally:
        if had_bars:
            transformers_logging.enable_progress_bar()
    if missing := sorted(report["missing_keys"]):
        raise SareError(f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be random.")
    if place.type == "cpu":
        # A checkpoint's file stays mapped while any weight of it is in use. Packing copies the others.
        for module in loaded.modules():
            for parameter in [] if type(module) is torch.nn.Linear else module.parameters(recurse=False):
                parameter.data = parameter.data.clone()
    return LanguageModel(loaded, tokenizer, name, revision)


def _spreading(folder: Path, place: torch.device, device: str | None) -> dict[str, Any]:
    """Arguments that spread a model over the GPUs, and then main memory, if it is too large for one."""
    if place.type != "cuda" or device not in (None, "auto"):
        return {}
    # The rest of each card is for the cache.
    cards = range(torch.cuda.device_count())
    room = {card: int(0.75 * hardware.free_memory(torch.device("cuda", card))) for card in cards}
    if device is None and _checkpoint_bytes(folder) < room[0]:
        return {}
    return {"device_map": "auto", "max_memory": {**room, "cpu": hardware.free_memory(torch.device("cpu"))}}


def _checkpoint_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def default_dtype(config: Any, device: torch.device, checkpoint_bytes: int = 0) -> torch.dtype:
    if hardware.has_fast_bfloat16(device):
        return torch.bfloat16
    # Converting a large checkpoint holds it three times over. Its products are in float32 either way.
    if device.type == "cpu" and config.dtype == torch.bfloat16 and checkpoint_bytes > 4 * hardware.GB:
        return torch.bfloat16
    # On an older GPU, float32 would not fit. Gemma's states overflow float16.
    return torch.float16 if device.type == "cuda" and "gemma" not in config.model_type else torch.float32


def _wrap(model: Any, tokenizer: Any, dtype: Any, device: str | None) -> LanguageModel:
    if not hasattr(model, "generate") or tokenizer is None:
        raise SareError("Give a Hub id, a folder, or a loaded causal language model and its tokenizer.")
    if dtype not in (None, model.dtype) or (
        device not in (None, "auto") and torch.device(str(device)).type != model.device.type
    ):
        raise SareError(
            f"The model is loaded as {model.dtype} on {model.device}, and is never cast or moved. "
            "Leave out dtype and device, or load it as you want it."
        )
    name = model.name_or_path or type(model).__name__
    return LanguageModel(copy_sharing_weights(model), tokenizer, name, _fingerprint(model))


def _fingerprint(model: Any) -> str:
    """Stands for a revision, so that a model edited in memory never reuses another's stored run."""
    weights = [each.detach().flatten().view(torch.uint8) for each in model.parameters() if not each.is_meta]
    # Whole numbers add up exactly, in any order and on any device.
    words = [
        each.view(torch.int64) if len(each) % 8 == each.storage_offset() % 8 == 0 else each
        for each in weights
    ]
    sums = [int(each.sum()) for each in words]
    return digest([model.config.to_json_string(), sums])
