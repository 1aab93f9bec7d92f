"""The Deep-Thinking Ratio (Chen et al., 2026): the share of tokens that a model settles on late."""

import logging
import math
from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

from sare_utils.analysis.detection import Cases
from sare_utils.columns import Row
from sare_utils.model.engine.jobs import Activations
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.measurement import read_traces
from sare_utils.model.meter import Meter, Split, Tally
from sare_utils.settings import MeasureSettings
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import Run

log = logging.getLogger(__name__)
SETTLED_BITS, DEEP_PERCENT = 0.5, 85


def deep_tokens(logits_at: Callable[[int, Tensor], Tensor], tokens: Tensor, n_layers: int) -> Tensor:
    """Those of `tokens` for which no layer below the deep ones comes close to the last layer's prediction.

    `logits_at(layer, tokens)` is the logit lens. Most tokens settle just below the deep layers if they
    settle at all, so we search downwards, and drop each token at its first close layer.
    """
    final = logits_at(n_layers, tokens).float().softmax(-1)
    for layer in range(math.ceil(DEEP_PERCENT * n_layers / 100) - 1, 0, -1):
        if len(tokens):
            unsettled = jensen_shannon(logits_at(layer, tokens).float().softmax(-1), final) > SETTLED_BITS
            tokens, final = tokens[unsettled], final[unsettled]
    return tokens


def jensen_shannon(p: Tensor, q: Tensor) -> Tensor:
    """The divergence between rows of chances, in bits, so from 0 to 1."""

    def entropy(chances: Tensor) -> Tensor:
        chances = chances.clamp(min=1e-30)
        return -chances.log2().mul_(chances).sum(-1)

    return entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2


def ensure_deep_thinking(run: Run, n: int, load: Callable[[str | None, str | None], LanguageModel]) -> None:
    """Store the ratio for the run's first `n` right and `n` wrong answers, unless it has them."""
    cases = Cases(run.traces, run.steps)
    traces, stored = cases.traces.groupby(cases.wrong).head(n), run.extra("deep_thinking")
    if stored is not None:
        traces = traces[~traces["id"].isin(stored["id"])]
    if traces.empty:
        return
    log.info("Taking the Deep-Thinking Ratio of %d traces of %s", len(traces), run.label)
    generation = run.manifest["generation"]
    meter = _LensMeter(load(generation["dtype"], generation["revision"]))
    records = traces.filter(["id", "prompt", "response", "token_ids"]).to_dict("records")
    read_traces(meter.lm, records, MeasureSettings(), meter, lambda: None)
    with (folder := RunFolder(run.path)).writing():
        folder.put("deep_thinking", pd.DataFrame(folder.rows("deep_thinking") + meter.found))


class _LensMeter(Meter):
    def __init__(self, lm: LanguageModel) -> None:
        super().__init__(lm)
        self.lm = lm
        self.found: list[Row] = []

    def add(self, trace: Row, split: Split, activations: Activations, tally: Tally | None = None) -> None:
        # A state predicts the token after it, so these are the response's tokens but for the first.
        lm, states, unembedded = self.lm, activations.states[:-1], 0

        def logits_at(layer: int, tokens: Tensor) -> Tensor:
            nonlocal unembedded
            unembedded += len(tokens)
            return lm.lens(states[tokens, layer])

        groups = torch.arange(len(states), device=states.device).split(max(1, 2**23 // lm.vocabulary))
        deep = sum(len(deep_tokens(logits_at, tokens, lm.n_layers)) for tokens in groups)
        extra = unembedded / len(states) * lm.vocabulary * lm.width / lm.n_parameters
        self.found.append({"id": trace["id"], "ratio": deep / len(states), "passes": 1 + extra})
