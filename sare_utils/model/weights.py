"""A checksum of a model's weights, which is the same on the Hub, in any folder, and in memory."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sare_utils.inputs import hub
from sare_utils.inputs.problems import digest
from sare_utils.model import adapters

_IN_REVISION = "+"  # a loaded model's revision ends in this and its checksum


def weights_checksum(model: str, revision: str | None) -> str | None:
    """Of a Hub id or folder at that `revision`. None if its files are not here, or have changed since."""
    if revision and revision.startswith(hub.IN_MEMORY):
        return revision.partition(_IN_REVISION)[2] or None
    folder = hub.files_at(model, revision)
    return _folder_checksum(folder, revision) if folder else None


@cache
def _folder_checksum(folder: Path, revision: str | None) -> str | None:
    """The `revision` keeps a folder whose files have changed from being taken for what it was."""
    parts: list[Any] = []
    if (folder / hub.ADAPTER_CONFIG).exists():
        config = adapters.read_config(folder, folder.name)
        parts += [config.lora_alpha, config.alpha_pattern, config.use_rslora]
    if base := hub.adapter_base(folder):
        parts.append(weights_checksum(base[0], hub.folder_revision(base[0]) or base[1]))
    try:
        return None if None in parts else _checksum(_stored_tensors(folder), parts)
    except SafetensorError:
        return None  # loading it will name the damaged file


def revision_suffix(model: Any) -> str:
    """What lets `weights_checksum` know a loaded `model` by its revision alone."""
    tensors = ((name, each) for name, each in model.named_parameters() if not each.is_meta)
    return _IN_REVISION + _checksum(tensors, adapters.adapter_state(model))


def _stored_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for file in hub.weight_files(folder):
        with safe_open(file, "pt") as weights:
            yield from ((name, weights.get_tensor(name)) for name in weights.keys())  # noqa: SIM118


def _checksum(tensors: Iterable[tuple[str, Tensor]], adapter: list[Any]) -> str:
    """Loading may rename a weight, cast it or tie it to another, so only its layer's number counts."""
    found = {(*re.findall(r"\d+", name), _rows_digest(tensor)) for name, tensor in tensors}
    return digest([sorted(found), adapter])


def _rows_digest(tensor: Tensor) -> str:
    """Each row's bits are added as whole numbers, which is exact on any device, and quick."""
    rounded = tensor.detach().to(torch.bfloat16).to(torch.float16)  # what either dtype keeps of a weight
    rows = torch.atleast_1d(rounded).unsqueeze(-1).flatten(1)
    sums = rows.contiguous().view(torch.int16).sum(1, dtype=torch.int16)
    return hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest()
