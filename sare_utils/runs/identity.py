"""Which stored run, if any, holds the traces that a model, a sample and some settings ask for."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sare_utils.inputs.problems import digest
from sare_utils.runs.model_source import ModelSource, shared_name
from sare_utils.settings import DECODING, NO_THINKING, Settings, Thinking
from sare_utils.store.manifest import Manifest, read_manifest
from sare_utils.store.run import plain_name
from sare_utils.text import prompts


class Sample(NamedTuple):
    rows: pd.DataFrame  # problems to solve, or traces to score, with the `id` of each trace
    source: dict[str, Any]  # the dataset's name and digest
    kinds: tuple[str, ...] = ()  # of the answers in the whole dataset; none for traces to score
    file: str = ""  # the full path of the user's file, which is no part of the run's identity

    def suit(self, settings: Settings, thinking: Thinking) -> Settings:
        """A trace that exists shows by itself whether it thinks."""
        return settings.suited_to(thinking) if self.kinds else settings

    def identity(self, suited: Settings) -> dict[str, Any]:
        """All that decides the traces, but for the model."""
        if not self.kinds:
            return self.source | {"seed": suited.seed, "chat_template_args": suited.chat_template_args}
        forms = prompts.PAPER_FORMS if suited.prompt == "auto" else [suited.prompt]
        templates = [prompts.template(kind, form) for kind in self.kinds for form in forms]
        decoding = {name: getattr(suited, name) for name in DECODING}
        return self.source | {"templates_digest": digest(templates)} | decoding


class Stored(NamedTuple):
    path: Path
    manifest: Manifest
    has_step_mode: bool  # whether it was also measured as asked


def model_folder(root: Path, name: str) -> Path:
    return root / plain_name(shared_name(name))


def find_stored(
    root: Path, model: ModelSource, sample: Sample, settings: Settings, thinking: Thinking | None = None
) -> list[Stored]:
    """The runs with the traces asked for, those with the same step mode first.

    Without `thinking`, each run's manifest says what the chat template does, so that no model is loaded.
    """
    dtype, found = settings.dtype or model.dtype, []
    pattern = f"{plain_name(sample.source['dataset'])}-*/manifest.json"
    for file in sorted(model_folder(root, model.name).glob(pattern)):
        manifest = read_manifest(file.parent)
        made = manifest["generation"]
        if not model.may_have_measured(made["model"], made["revision"]) or dtype not in (None, made["dtype"]):
            continue
        made["model"] = model.name
        suited = sample.suit(settings, thinking or manifest.get("thinking", NO_THINKING))
        if made | sample.identity(suited) == made:
            found.append(Stored(file.parent, manifest, manifest["measurement"]["steps"] == suited.steps))
    return sorted(found, key=lambda stored: not stored.has_step_mode)
