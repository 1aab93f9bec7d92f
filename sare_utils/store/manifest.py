"""A run's manifest: all that decides its numbers, and where they were computed."""

import json
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from sare_utils.errors import SareError
from sare_utils.settings import Thinking

FORMAT = 1


class Machine(TypedDict):
    device: str
    engine: str
    versions: dict[str, str]


class Manifest(TypedDict):
    """`generation` and `measurement` name the run's folder. The rest is added as the run is recorded."""

    format: int
    generation: dict[str, Any]  # model, revision, dtype, dataset, and the settings that decide the traces
    measurement: dict[str, Any]  # the step mode
    templates: NotRequired[dict[str, str]]  # the user's turn, by kind of answer
    thinking: NotRequired[Thinking]  # what the chat template does about it
    chat_digest: NotRequired[str]  # of the text that the chat template puts around the user's turn
    computed_on: NotRequired[list[Machine]]
    n_layers: NotRequired[int]
    seconds: NotRequired[float]
    unfinished: NotRequired[bool]
    detector: NotRequired[str]


def is_scored(manifest: Manifest) -> bool:
    """Whether the traces came from a file, and not from the run's model."""
    return "traces_digest" in manifest["generation"]


def read_manifest(path: Path) -> Manifest:
    try:
        manifest = json.loads((path / "manifest.json").read_text(encoding="utf-8"))
        version = manifest["format"]
        if version == FORMAT:
            given = {*manifest["generation"], *manifest["measurement"]}
            if lacking := {"model", "revision", "dtype", "dataset", "seed", "steps"} - given:
                raise ValueError(f"it lacks {', '.join(sorted(lacking))}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SareError(f"{path} is not a stored run: cannot read its manifest.json ({error}).") from error
    if version != FORMAT:
        raise SareError(f"{path} has format {version}, and this version reads {FORMAT}. Upgrade sare-utils.")
    return manifest
