"""Read a few traces again, for what needs the model: the other precision, the economies, one step whole."""

import logging
from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

from sare_utils.columns import BATCHES, STRIDES, Row
from sare_utils.errors import SareError
from sare_utils.model import geometry
from sare_utils.model.engine.jobs import Activations
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.measurement import read_traces
from sare_utils.model.meter import Meter, Split, Tally
from sare_utils.settings import MeasureSettings
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import Run
from sare_utils.text.steps import MIN_TOKENS

log = logging.getLogger(__name__)


def ensure_study(run: Run, n: int, load: Callable[[str | None, str | None], LanguageModel]) -> None:
    """Store the `study` and `example` tables of the run's first `n` measured traces, unless it has them."""
    traces = run.traces[run.traces["unmeasured"] == ""].head(n)
    stored = run.extra("study")
    if traces.empty or (stored is not None and traces["id"].isin(stored["id"]).all()):
        return
    log.info("Studying %d traces of %s", len(traces), run.label)
    settings, generation = MeasureSettings(**run.manifest["measurement"]), run.manifest["generation"]
    supplied = run.steps.groupby("id")["text"].agg(list)
    rows = traces.assign(steps=traces["id"].map(supplied).where(traces["step_mode"] == "supplied"))
    records = rows.filter(["id", "prompt", "response", "token_ids", "steps"]).to_dict("records")

    def read(dtype: str) -> tuple[pd.DataFrame, list[Row]]:
        meter = _StudyMeter(load(dtype, generation["revision"]))
        read_traces(meter.lm, records, settings, meter, lambda: None)
        steps = pd.DataFrame(meter.take().steps)[
            ["id", "step", "n_tokens", "energy", "energy_debiased", "norm_ratio"]
        ]
        return steps.merge(pd.DataFrame(meter.extras), on=["id", "step"]), meter.example

    rounded, _ = read("bfloat16")
    exact, example = read("float32")
    if not example:
        raise SareError(f"The first {n} traces of {run.label} have no step of {MIN_TOKENS} tokens to study.")
    study = exact.merge(rounded[["id", "step", "energy"]], on=["id", "step"], suffixes=("", "_bfloat16"))
    folder = RunFolder(run.path)
    with folder.writing():
        folder.put("example", pd.DataFrame(example).merge(study[["id", "step", "energy"]]))
        folder.put("study", study)


class _StudyMeter(Meter):
    def __init__(self, lm: LanguageModel) -> None:
        super().__init__(lm)
        self.lm = lm
        self.extras: list[Row] = []
        self.example: list[Row] = []
        self.example_distance = 1000

    def add(self, trace: Row, split: Split, activations: Activations, tally: Tally | None = None) -> None:
        super().add(trace, split, activations)
        text, _, alignment = split
        layers = activations.states.to(self.device)[:, self.layers.numbered[1:]]
        for number, span in enumerate(alignment.spans, 1):
            states, place = layers[span.first_token : span.end_token], {"id": trace["id"], "step": number}
            if len(states) < MIN_TOKENS:
                continue
            sizes = {"width": self.lm.width, "parameters": self.lm.n_parameters}
            self.extras.append(place | sizes | economies(states))
            # About twenty tokens make a Gram matrix that can be read.
            if (distance := abs(len(states) - 20)) < self.example_distance:
                self.example_distance, said = distance, text[span.start : span.end]
                self.example = [place | {"text": said} | layer for layer in _compact(states)]


def economies(states: Tensor) -> Row:
    """A step's energy from every few of its (tokens, L, d) layers, and from mini-batches of its tokens."""
    tokens, depth, _ = states.shape
    every = torch.arange(depth, device=states.device)
    found = {}
    for stride in STRIDES:
        kept = every[(every % stride == 0) | (every == depth - 1)]
        found[f"stride_{stride}"] = _energy(_totals(states, kept), tokens, debiased=False)
    shuffled = states[torch.randperm(tokens, generator=torch.Generator().manual_seed(0))]
    for most in BATCHES:
        size = min(most, tokens)
        # As in Nguyen et al. (2021), unbiased HSIC is summed over batches of one size, and then normalised.
        batches = [batch for batch in shuffled.split(size) if len(batch) == size]
        moments = torch.stack([_totals(batch, every) for batch in batches]).sum(0)
        found[f"batch_{most}"] = _energy(moments, size, debiased=True)
    return found


def _totals(states: Tensor, layers: Tensor) -> Tensor:
    step = states[:, layers].transpose(0, 1).float()[None]
    return geometry.moments(step, torch.tensor([len(states)], device=states.device)).totals[0]


def _energy(moments: Tensor, tokens: int, debiased: bool) -> float:
    return (1 - geometry.cka_from_moments(moments.cpu()[None], torch.tensor([tokens]))[debiased]).sum().item()


def _compact(states: Tensor) -> list[Row]:
    """Each layer's states, turned into as many dimensions as there are tokens. No inner product changes."""
    turned = torch.linalg.qr(states.permute(1, 2, 0).double().cpu()).R.mT.float()
    return [{"layer": layer, "states": matrix.tolist()} for layer, matrix in enumerate(turned, 1)]
