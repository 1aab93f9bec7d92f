"""The choices of the analysis. The command reads them at start-up, so this loads no library."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

lazy import pandas as pd

from sare_utils.errors import SareError
from sare_utils.settings import check_fields, option

type FeatureFunction = Callable[[pd.DataFrame], Mapping[str, float]]
# The choices that are also flags of the command and parameters of a chapter.
PARAMETERS = ("energy", "K", "layers", "folds", "repeats")
_ANY_DEPTH = 10**6


@dataclass(frozen=True)
class Analysis:
    """The choices of the analysis. The defaults are the paper's, and changing one needs no model.

    `K` is the number of reasoning states. `energy` names the column of the steps that is their energy.
    `layers`, as "FIRST:LAST" from 1, sums the paper's energy over part of the depth. `folds` and `repeats`
    are the cross-validation's.

    `features` is a function from one trace's steps, with their `energy` and `state`, to a dict of numbers,
    in place of the paper's 12. `clusterer` is a scikit-learn estimator with `fit` and `predict`, in place
    of K-Means with `K` clusters. `classifier` is one with `predict_proba`, in place of the scaled logistic
    regression.
    """

    K: int = option(7, int, "number of reasoning states", 1)
    layers: str | None = option(None, str, "FIRST:LAST, the layers that energy spans (all)")
    folds: int = option(5, int, "folds of the cross-validation", 2)
    repeats: int = option(3, int, "repeats of the cross-validation", 1)
    energy: str = option("energy", str, "the column of the steps to use as their energy")
    features: FeatureFunction | None = None
    clusterer: Any = None
    classifier: Any = None

    def __post_init__(self) -> None:
        check_fields(self)
        self.layer_span(_ANY_DEPTH)
        if self.layers is not None and self.energy != "energy":
            raise SareError(f"layers cannot go with {self.energy}, which is stored only for the whole depth.")
        if self.features is not None and not callable(self.features):
            raise SareError(f"features must be a function of one trace's steps, not {self.features!r}.")
        _require_estimator("clusterer", self.clusterer, "predict")
        _require_estimator("classifier", self.classifier, "predict_proba")

    @property
    def is_papers_energy(self) -> bool:
        """Whether energy is Eq. 4 over the whole depth, so that the other stored terms fit with it."""
        return self.energy == "energy" and self.layers is None

    @property
    def first_layer(self) -> int:
        """The layer at which a depth profile starts, counted from 1."""
        return self.layer_span(_ANY_DEPTH)[0]

    def using(self, **choices: Any) -> Analysis:
        """A copy with these choices. One that is None stays as it is."""
        return replace(self, **{name: value for name, value in choices.items() if value is not None})

    def layer_span(self, n_layers: int) -> tuple[int, int]:
        """The first and last layer that energy spans in a model of `n_layers`, counted from 1."""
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


def _require_estimator(name: str, estimator: Any, method: str) -> None:
    if estimator is None:
        return
    if isinstance(estimator, type):
        raise SareError(f"{name} must be an estimator, such as {estimator.__name__}(), and not its class.")
    if not (hasattr(estimator, "fit") and hasattr(estimator, method)):
        raise SareError(f"{name} needs the methods fit and {method}, and {estimator!r} lacks one.")
