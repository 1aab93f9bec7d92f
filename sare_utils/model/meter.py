"""Reduce a response's activations to rows of numbers. Every trace is measured here, whoever wrote it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sare_utils.columns import CONFIDENCE_COLUMNS, Row
from sare_utils.model import geometry
from sare_utils.model.engine.jobs import Activations
from sare_utils.model.language_model import LanguageModel
from sare_utils.text.steps import Alignment, Span


class Rows(NamedTuple):
    traces: list[Row]
    steps: list[Row]
    pooled: list[Row]


class _Sums(NamedTuple):
    """One trace's small results, still on the device."""

    moments: Tensor  # each step's, and last the last step's without its answer line
    cumulative: Tensor  # (steps, 128, 128)
    pooled: Tensor  # (1 + steps, 2, d): the whole response first
    layer_means: Tensor  # (1, L + 1, d)
    confidence: Tensor  # (tokens, 4)


class Meter:
    """`add` only queues work on the device. `take` finishes all that was added, in one batch."""

    def __init__(self, lm: LanguageModel) -> None:
        self.n_layers = last = lm.n_layers
        self.device = torch.device("cpu") if lm.device.type == "mps" else lm.device  # MPS has no float64
        # Layers 0..L as transformers gives them, then L-1 against the last block before its norm.
        self.chain = torch.tensor([*range(last), last + 1, last - 1, last], device=self.device)
        self.pooled_layers = [max(1, last // 2), max(1, round(2 * last / 3))]
        self.projection = torch.from_numpy(geometry.projection(lm.width)).to(self.device, torch.float32)
        self.waiting: dict[object, tuple[Row, str, Alignment, _Sums]] = {}
        self.skipped: list[Row] = []
        self.steps_waiting = 0

    @property
    def is_full(self) -> bool:
        return self.steps_waiting >= 256

    def skip(self, trace: Row, n_tokens: int, reason: str) -> None:
        blanks = dict.fromkeys([*CONFIDENCE_COLUMNS, "coe_r", "coe_c"], np.nan)
        self.skipped.append(trace | _counts(n_tokens, Alignment([], "", None), reason) | blanks)

    def add(self, trace: Row, text: str, alignment: Alignment, activations: Activations) -> None:
        states = activations.states.to(self.device)
        # An empty stand-in keeps every tensor's shape where a trace has no steps.
        spans = alignment.spans or [Span(0, 0, 0, 0)]
        pieces = [states[span.first_token : span.end_token] for span in spans]
        moments = [self._moments(piece) for piece in pieces]
        cut = alignment.before_answer
        moments.append(self._moments(states[spans[-1].first_token : cut]) if cut else moments[-1])
        projected = (states[:, -1].float() @ self.projection).double()
        covariances = [(h := projected[span.first_token : span.end_token]).T @ h for span in spans]
        means = torch.stack([piece.mean(0, dtype=torch.float32) for piece in [states, *pieces]])
        sums = _Sums(
            torch.stack(moments),
            torch.stack(covariances).cumsum(0),
            torch.stack([means[:, layer] for layer in self.pooled_layers], dim=1),
            means[:1].index_select(1, self.chain[:-2]).double(),
            activations.confidence.clone(),
        )
        self.waiting[trace["id"]] = trace, text, alignment, sums
        self.steps_waiting += len(spans)

    def _moments(self, states: Tensor) -> Tensor:
        if len(states) == 0:
            return torch.zeros(len(self.chain) - 1, 3, 3, dtype=torch.float64, device=self.device)
        return geometry.layer_moments(states, self.chain)

    def take(self) -> Rows:
        rows = Rows(list(self.skipped), [], [])
        if self.waiting:
            self._finish(rows, list(self.waiting.values()))
        # Only now, so that running out of memory above loses nothing.
        self.waiting, self.skipped, self.steps_waiting = {}, [], 0
        return rows

    def _finish(self, rows: Rows, waiting: list[tuple[Row, str, Alignment, _Sums]]) -> None:
        parts = list(zip(*(sums for *_, sums in waiting), strict=True))
        joined = _Sums(*map(torch.cat, parts))
        finite = joined.cumulative.isfinite().all(-1).all(-1)[:, None]
        joined = joined._replace(
            cumulative=geometry.spectra(joined.cumulative.nan_to_num(0, 0, 0)).where(finite, torch.nan),
            layer_means=torch.stack(geometry.chain_of_embedding(joined.layer_means), dim=1),
        )
        split = [whole.cpu().split([len(p) for p in part]) for whole, part in zip(joined, parts, strict=True)]
        for (trace, text, alignment, _), *results in zip(waiting, *split, strict=True):
            self._write(rows, trace, text, alignment, *results)

    def _write(self, rows: Rows, trace: Row, text: str, alignment: Alignment, *results: Tensor) -> None:
        moments, last, spans = results[0], self.n_layers, alignment.spans
        spectra, pooled, coe, confidence = (result.numpy() for result in results[1:])
        sizes = torch.tensor([span.n_tokens for span in spans] + [0] * (len(moments) - len(spans)))
        terms, debiased = (1 - values.numpy() for values in geometry.cka_from_moments(moments, sizes))
        energies = terms[:, 1:last].sum(1)
        for index, span in enumerate(spans):
            rows.steps.append(
                {
                    "id": trace["id"],
                    "step": index + 1,
                    "text": text[span.start : span.end],
                    "start": span.start,
                    "end": span.end,
                    "n_tokens": span.n_tokens,
                    "energy": energies[index],
                    "energy_debiased": debiased[index, 1:last].sum(),
                    "embedding_term": terms[index, 0],
                    "prenorm_term": terms[index, -1],
                    "energy_without_answer": energies[-1 if index == len(spans) - 1 else index],
                    "depth_profile": terms[index, 1:last].astype(np.float32),
                    "spectrum": spectra[index].astype(np.float32),
                }
                | _confidence(confidence[span.first_token : span.end_token])
            )
        for step, states in enumerate(pooled[: len(spans) + 1]):
            for layer, state in dict(zip(self.pooled_layers, states, strict=True)).items():
                rows.pooled.append({"id": trace["id"], "step": step, "layer": layer, "state": state})
        undefined = int(np.isnan(energies[: len(spans)]).sum())
        reason = "no steps" if not spans else "undefined energy" if undefined == len(spans) else ""
        counts = _counts(len(confidence), alignment, reason, undefined)
        rows.traces.append(
            trace | counts | _confidence(confidence) | {"coe_r": coe[0, 0], "coe_c": coe[0, 1]}
        )


def _counts(n_tokens: int, alignment: Alignment, reason: str, undefined: int = 0) -> Row:
    return {
        "n_tokens": n_tokens,
        "n_steps": len(alignment.spans),
        "step_mode": alignment.mode,
        "unassigned_tokens": n_tokens - sum(span.n_tokens for span in alignment.spans),
        "undefined_steps": undefined,
        "unmeasured": reason,
    }


def _confidence(signals: np.ndarray) -> Row:
    if len(signals) == 0:
        return dict.fromkeys(CONFIDENCE_COLUMNS, np.nan)
    means = signals.mean(0, dtype=np.float64)
    return dict(
        zip(CONFIDENCE_COLUMNS, [*means, -np.exp(-means[0]), float(signals[:, 0].min())], strict=True)
    )
