"""Load a model from the Hub or a folder, without remote code or pickles."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging as transformers_logging

from sare_utils.errors import SareError
from sare_utils.inputs import hub
from sare_utils.inputs.problems import digest
from sare_utils.model import adapters, hardware
from sare_utils.model.language_model import LanguageModel, copy_sharing_weights
from sare_utils.model.weights import revision_suffix
from sare_utils.settings import dtype_name

_PLAIN_TEXT = "the sum of 2 and 3\nis 5"
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}  # the weights that loading converts


def load_model(
    model: Any,
    tokenizer: Any = None,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | None = None,
    revision: str | None = None,
) -> LanguageModel:
    """Load a Hub id or a folder, or wrap a model and tokenizer that are loaded already.

    `model` may be a LoRA adapter's Hub id or folder, or a `PeftModel`. `tokenizer` replaces the model's own,
    and `revision` picks a commit on the Hub. `dtype` and `device` default to the fastest safe choice.
    A loaded model is never cast, moved or changed.
    """
    wanted = dtype and getattr(torch, dtype_name(dtype))
    if not isinstance(model, str | Path):
        return _wrap(model, tokenizer, wanted, device)
    place = hardware.choose_device(None if device == "auto" else device)
    name = hub.model_name(model)
    folder, revision = hub.fetch_model(name, revision)
    base = hub.adapter_base(folder)
    base_name, base_folder = (base[0], hub.fetch_model(*base)[0]) if base else (name, folder)
    with _loading(name, place):
        adapter = adapters.read_config(folder, name) if base else None
        config = AutoConfig.from_pretrained(base_folder, trust_remote_code=False)
        config.name_or_path = base_name  # by which transformers repairs some tokenizers
        own_tokenizer = (folder / "tokenizer.json").exists()
        tokenizer = tokenizer or _load_tokenizer(folder if own_tokenizer else base_folder, config)
        _require_round_trip(tokenizer, name)
        wanted = wanted or default_dtype(config, place, _weight_bytes(base_folder))
        loaded = _load_weights(base_name, base_folder, wanted, place, device)
        if adapter:
            _weight_bytes(folder)  # names a damaged file
            loaded = adapters.with_adapter(loaded, folder, adapter, len(tokenizer) if own_tokenizer else 0)
    if place.type == "cpu":
        # A checkpoint's file stays mapped while any weight of it is in use. Packing copies the others.
        for module in loaded.modules():
            for parameter in [] if type(module) is torch.nn.Linear else module.parameters(recurse=False):
                parameter.data = parameter.data.clone()
    return LanguageModel(loaded, tokenizer, name, revision)


@contextmanager
def _loading(name: str, place: torch.device) -> Iterator[None]:
    """With no progress bars, and with the libraries' errors put in the user's terms."""
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    except SareError:
        raise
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


def _load_tokenizer(folder: Path, config: Any) -> Any:
    """A checkpoint may name a class that overrides its tokenizer.json, as some of DeepSeek's do."""
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if _round_trip(tokenizer) != _PLAIN_TEXT and (folder / "tokenizer.json").exists():
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer


def _round_trip(tokenizer: Any) -> str:
    ids = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()


def _require_round_trip(tokenizer: Any, name: str) -> None:
    if (text := _round_trip(tokenizer)) != _PLAIN_TEXT:
        raise SareError(
            f"The tokenizer of {name} turns {_PLAIN_TEXT!r} into {text!r}, so prompts and steps would be "
            "garbled. Upgrade transformers, or give sare.load_model a tokenizer that keeps text as it is."
        )


def _load_weights(name: str, folder: Path, dtype: Any, place: torch.device, device: str | None) -> Any:
    spreading = _spreading(_weight_bytes(folder, dtype), place, device)
    result: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,  # casting later would round RoPE's frequencies
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
        **spreading,
    )
    model, report = result
    if missing := sorted(report["missing_keys"]):
        raise SareError(f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be random.")
    return model if spreading else model.to(place)


def _spreading(weight_bytes: int, place: torch.device, device: str | None) -> dict[str, Any]:
    """Arguments that spread a model over the GPUs, and then main memory, if it is too large for one."""
    if place.type != "cuda" or device not in (None, "auto"):
        return {}
    # The rest of each card is for the cache.
    cards = range(torch.cuda.device_count())
    room = {card: int(0.75 * hardware.free_memory(torch.device("cuda", card))) for card in cards}
    if device is None and weight_bytes < room[0]:
        return {}
    return {"device_map": "auto", "max_memory": {**room, "cpu": hardware.free_memory(torch.device("cpu"))}}


def _weight_bytes(folder: Path, dtype: torch.dtype | None = None) -> int:
    """As stored, or once loaded as `dtype`. Only the files' headers are read."""
    total = 0
    for file in hub.weight_files(folder):
        total += file.stat().st_size
        try:
            with safe_open(file, "pt") as weights:
                for weight in map(weights.get_slice, weights.keys()):
                    if dtype and (stored := _FLOAT_BYTES.get(weight.get_dtype())):
                        total += prod(weight.get_shape()) * (dtype.itemsize - stored)
        except SafetensorError as error:
            raise SareError(
                f"{file} is damaged or cut short ({error}). Delete it, and download or save it again."
            ) from error
    return total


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
    model = adapters.without_wrapper(model)
    name = model.name_or_path or type(model).__name__
    if Path(name).is_dir():
        name = hub.model_name(name)
    if adapters.adapter_state(model):
        name += "-with-adapter"
    _require_round_trip(tokenizer, name)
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
    exact = digest([model.config.to_json_string(), sums, *adapters.adapter_state(model)])
    return hub.IN_MEMORY + exact + revision_suffix(model)
