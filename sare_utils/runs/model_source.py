"""A run's model, which is loaded only when some work needs it."""

import gc
import logging
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from sare_utils.errors import SareError
from sare_utils.inputs import hub

if TYPE_CHECKING:
    from sare_utils.model.language_model import LanguageModel

log = logging.getLogger(__name__)
Model: TypeAlias = "str | Path | LanguageModel"  # a Hub id, a folder, or what `load_model` gives


class ModelSource:
    """`revision` and `dtype` are None where a stored run may decide them."""

    def __init__(self, model: Model, device: str | None = None) -> None:
        self.device = device
        self.given: LanguageModel | None = None
        self.held: LanguageModel | None = None
        self.dtype: str | None = None
        if isinstance(model, str | Path):
            self.name = hub.model_name(model)
            self.revision = hub.folder_revision(self.name)
        elif hasattr(model, "why_stock"):
            self.given, self.name, self.revision, self.dtype = (
                model,
                model.name,
                model.revision,
                model.dtype_name,
            )
        else:
            raise SareError("Give a Hub id, a folder, or what sare.load_model(model, tokenizer) returns.")

    def load(self, dtype: str | None, revision: str | None) -> "LanguageModel":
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
        log.info("Loading %s", self.name)
        from sare_utils.model.loading import load_model

        self.release()
        self.held = load_model(self.name, dtype=dtype, device=self.device, revision=revision)
        return self.held

    def release(self) -> None:
        if self.held:
            self.held = None
            gc.collect()
