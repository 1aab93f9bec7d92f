"""The choices of the analysis. The command reads them at start-up, so this loads no library."""

import re
from dataclasses import dataclass

from sare_utils.errors import SareError
from sare_utils.settings import check_fields, option


@dataclass(frozen=True)
class Analysis:
    """The choices of the analysis. Changing one needs no model."""

    K: int = option(7, int, "number of states", 1)
    layers: str | None = option(None, str, "FIRST:LAST, the layers that energy spans (all)")
    folds: int = option(5, int, "folds of the cross-validation", 2)
    repeats: int = option(3, int, "repeats of the cross-validation", 1)

    def __post_init__(self) -> None:
        check_fields(self)
        self.layer_span(10**6)

    def layer_span(self, n_layers: int) -> tuple[int, int]:
        """The first and last layer, counted from 1."""
        if self.layers is None:
            return 1, n_layers
        span = re.fullmatch(r"(\d*):(\d*)", self.layers)
        first, last = (int(span[1] or 1), int(span[2] or n_layers)) if span else (0, 0)
        if not 1 <= first < last:
            raise SareError(
                f"layers must be FIRST:LAST with 1 <= FIRST < LAST, such as 2:30, not {self.layers!r}."
            )
        if last > n_layers:
            raise SareError(f"layers is {self.layers}, but the model has {n_layers} layers.")
        return first, last
