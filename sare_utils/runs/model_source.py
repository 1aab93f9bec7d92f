"""A run's model, which is loaded only when some work needs it."""

import gc
import logging
from pathlib import Path

from sare_utils.errors import SareError
from sare_utils.inputs import hub
lazy from sare_utils.model.language_model import LanguageModel

log = logging.getLogger(__name__)
type Model = str | Path | LanguageModel  # a Hub id, a folder, or what `load_model` gives


def shared_name(model: str) -> str:
    """A Hub id as it is, and a folder by its last part, since its full path may hold the user's name."""
    return f"./{Path(model).name}" if Path(model).is_absolute() else model


class ModelSource:
    """`revision` and `dtype` are None where a stored run may decide them."""

    def __init__(self, model: Model, device: str | None = None) -> None:
        self.device = device
        self.given: LanguageModel | None = None
        self.held: LanguageModel | None = None
        self.dtype: str | None = None
        if isinstance(model, str | Path):
            self.name = hub.model_name(model)
        elif hasattr(model, "why_stock"):
            self.given, self.name, self.dtype = model, model.name, model.dtype_name
        else:
            raise SareError("Give a Hub id, a folder, or what sare.load_model(model, tokenizer) returns.")

    @property
    def revision(self) -> str | None:
        return self.given.revision if self.given else hub.folder_revision(self.name)

    def may_have_measured(self, name: str, revision: str) -> bool:
        """Whether a run of that model and revision is this model's. A shared copy shortens the name."""
        if self.revision:
            return revision == self.revision and name in (self.name, shared_name(self.name))
        # A model in memory keeps its Hub id, whatever has been done to its weights.
        return name == self.name and not revision.startswith(hub.IN_MEMORY)

    def load(self, dtype: str | None, revision: str | None) -> LanguageModel:
        """The model at this dtype and revision. One loaded copy is held at a time."""
        for lm in (self.given, self.held):
            if lm and dtype in (None, lm.dtype_name) and revision in (None, lm.revision):
                return lm
        del lm
        if self.given:
            raise SareError(
                f"This needs {self.name} as {dtype} at revision {revision}, and a loaded model is never "
                "changed. Give its Hub id or its folder instead."
            )
        if revision and revision.startswith(hub.IN_MEMORY):
            raise SareError(f"This run was measured with a {self.name} that you had loaded. Pass that as lm.")
        log.info("Loading %s", self.name)
        from sare_utils.model.loading import load_model

        self.release()
        self.held = load_model(self.name, dtype=dtype, device=self.device, revision=revision)
        return self.held

    def release(self) -> None:
        if self.held:
            self.held = None
            gc.collect()
