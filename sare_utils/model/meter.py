"""Reduce a response's activations to rows of numbers. Every trace is measured here, whoever wrote it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sare_utils.columns import CONFIDENCE_COLUMNS, TOKEN_COLUMNS, Row
from sare_utils.model import geometry, hardware
from sare_utils.model.energies import EnergyFunction, Layers, StepMeasures, measure_steps, plain_energies
from sare_utils.model.engine.jobs import Activations
from sare_utils.model.language_model import LanguageModel
from sare_utils.text.steps import Alignment, Span

SAVE_SECONDS = 1.0


class Split(NamedTuple):
    """A response as the model reads it, which a tokenizer may have normalised."""

    text: str
    token_ends: Sequence[int]
    alignment: Alignment


class Rows(NamedTuple):
    traces: list[Row]
    steps: list[Row]
    pooled: list[Row]
    tokens: list[Row]  # one for each trace, with an array in each column but `id`


@dataclass(eq=False)
class Tally:
    """What is kept of a response's hidden states once they are dropped."""

    n_tokens: int = 0  # handed over so far
    spans: list[Span] = field(default_factory=list)  # the steps among them
    steps: list[StepMeasures] = field(default_factory=list)
    projected: list[Tensor] = field(default_factory=list)  # (tokens, 128) pieces, for the spectra
    layer_sums: Tensor = field(default_factory=lambda: torch.zeros(()))  # (L + 2, d)


class _Stretch(NamedTuple):
    """The states of some consecutive tokens, which hold whole steps."""

    tally: Tally
    states: Tensor
    steps: list[np.ndarray]  # each step's tokens, as indices of `states`
    without_answer: np.ndarray | None  # the last step's, without its final-answer line


class _Finished(NamedTuple):
    trace: Row
    split: Split
    tally: Tally
    confidence: Tensor  # (tokens, 4)


class Meter:
    """`add` gathers hidden states until they fill a batch. `take` gives the rows of all that was added."""

    def __init__(self, lm: LanguageModel, energies: Mapping[str, EnergyFunction] | None = None) -> None:
        self.layers, self.energies = Layers(lm.n_layers), energies or {}
        self.device = torch.device("cpu") if lm.device.type == "mps" else lm.device  # MPS has no float64
        self.projection = torch.from_numpy(geometry.projection(lm.width)).to(self.device, torch.float32)
        self.stretches: list[_Stretch] = []
        self.finished: dict[object, _Finished] = {}
        self.skipped: list[Row] = []
        self.tokens_waiting = self.steps_waiting = 0
        self.taken_at = time.monotonic()

    @property
    def is_full(self) -> bool:
        return self.steps_waiting >= 256

    @property
    def is_time_to_save(self) -> bool:
        return self.is_full or time.monotonic() - self.taken_at > SAVE_SECONDS

    def skip(self, trace: Row, n_tokens: int, reason: str) -> None:
        blanks = dict.fromkeys([*CONFIDENCE_COLUMNS, "coe_r", "coe_c"], np.nan)
        self.skipped.append(trace | _counts(n_tokens, Alignment([], "", None), reason) | blanks)

    def add(self, trace: Row, split: Split, activations: Activations, tally: Tally | None = None) -> None:
        """A finished trace. With a `tally`, the states are those that `add_steps` has not had."""
        tally, alignment = tally or Tally(), split.alignment
        self.add_steps(
            tally, alignment.spans[len(tally.spans) :], activations.states, alignment.before_answer
        )
        self.finished[trace["id"]] = _Finished(trace, split, tally, activations.confidence)
        self.steps_waiting += max(1, len(alignment.spans))

    def add_steps(
        self, tally: Tally, spans: list[Span], states: Tensor, answer_at: int | None = None
    ) -> None:
        """The states of a response's next tokens, and the steps among them."""
        if self.tokens_waiting >= hardware.batch_limits(self.device).meter_tokens:
            self._measure_stretches()
        steps = [np.arange(span.first_token, span.end_token) - tally.n_tokens for span in spans]
        without_answer = steps[-1][: answer_at - spans[-1].first_token] if answer_at else None
        self.stretches.append(_Stretch(tally, states.to(self.device), steps, without_answer))
        self.tokens_waiting += len(states)
        tally.n_tokens += len(states)
        tally.spans += spans

    def _measure_stretches(self) -> None:
        if not (stretches := self.stretches):
            return
        states = torch.cat([each.states for each in stretches]) if stretches[1:] else stretches[0].states
        starts = np.cumsum([0, *(len(each.states) for each in stretches)]).tolist()
        placed = list(zip(stretches, starts, strict=False))
        steps = measure_steps(
            states, [at + step for each, at in placed for step in each.steps], self.energies
        )
        cut_short = [at + each.without_answer for each, at in placed if each.without_answer is not None]
        measured, without_answer = iter(steps), iter(plain_energies(states, cut_short))
        projected = states[:, -1].float() @ self.projection
        sums = [each.states.sum(0, dtype=torch.float32) for each in stretches]
        # Only now is anything changed, so that running out of memory above loses nothing.
        for (stretch, at), layer_sums in zip(placed, sums, strict=True):
            tally = stretch.tally
            tally.steps += [next(measured) for _ in stretch.steps]
            if stretch.without_answer is not None:
                tally.steps[-1].columns["energy_without_answer"] = next(without_answer)
            tally.projected.append(projected[at : at + len(stretch.states)])
            tally.layer_sums = layer_sums.add_(tally.layer_sums)
        self.stretches, self.tokens_waiting = [], 0

    def take(self) -> Rows:
        rows = Rows(list(self.skipped), [], [], [])
        if finished := list(self.finished.values()):
            self._measure_stretches()
            means = torch.stack([each.tally.layer_sums / each.tally.n_tokens for each in finished])
            coe = torch.stack(geometry.chain_of_embedding(means[:, self.layers.numbered].double()), dim=1)
            spectra = iter(self._spectra([each.tally for each in finished]))
            pooled = means[:, self.layers.pooled].cpu().numpy()
            for each, (coe_r, coe_c), mean in zip(finished, coe.tolist(), pooled, strict=True):
                confidence = each.confidence.cpu().numpy()
                rows.traces.append(_trace_row(each, confidence) | {"coe_r": coe_r, "coe_c": coe_c})
                for number, span in enumerate(each.tally.spans, 1):
                    rows.steps.append(_step_row(each, number, span, next(spectra), confidence))
                rows.pooled.extend(self._pooled_rows(each, mean))
                rows.tokens.append(_token_row(each, confidence))
        self.finished, self.skipped, self.steps_waiting = {}, [], 0
        self.taken_at = time.monotonic()
        return rows

    def _spectra(self, tallies: list[Tally]) -> np.ndarray:
        """Of each step in turn: the eigenvalues of its trace's covariance, summed up to that step (A.1)."""
        cumulative = [torch.empty(0, geometry.PROJECTED, geometry.PROJECTED, device=self.device).double()]
        for tally in tallies:
            projected = torch.cat(tally.projected).double()
            if steps := [projected[span.first_token : span.end_token] for span in tally.spans]:
                cumulative.append(torch.stack([step.T @ step for step in steps]).cumsum(0))
        return geometry.spectra(torch.cat(cumulative)).float().cpu().numpy()

    def _pooled_rows(self, finished: _Finished, whole_mean: np.ndarray) -> list[Row]:
        """Step 0 is the whole response, which has a mean alone."""
        states: list[tuple[Any, Any]] = [
            (whole_mean, [None] * len(whole_mean)),
            *((s.means, s.lasts) for s in finished.tally.steps),
        ]
        return [
            {"id": finished.trace["id"], "step": step, "layer": layer, "state": mean, "last_state": last}
            for step, (means, lasts) in enumerate(states)
            for layer, mean, last in zip(self.layers.pooled, means, lasts, strict=True)
        ]


def _trace_row(finished: _Finished, confidence: np.ndarray) -> Row:
    steps = finished.tally.steps
    undefined = sum(bool(np.isnan(step.columns["energy"])) for step in steps)
    reason = "no steps" if not steps else "undefined energy" if undefined == len(steps) else ""
    counts = _counts(len(confidence), finished.split.alignment, reason, undefined)
    return finished.trace | counts | _confidence(confidence)


def _step_row(finished: _Finished, number: int, span: Span, spectrum: np.ndarray, signals: np.ndarray) -> Row:
    return {
        "id": finished.trace["id"],
        "step": number,
        "text": finished.split.text[span.start : span.end],
        "start": span.start,
        "end": span.end,
        "n_tokens": span.n_tokens,
        **finished.tally.steps[number - 1].columns,
        "spectrum": spectrum,
        **_confidence(signals[span.first_token : span.end_token]),
    }


def _token_row(finished: _Finished, confidence: np.ndarray) -> Row:
    """A token outside every step has step 0, and no share."""
    steps, shares = np.zeros(len(confidence), np.int32), np.full(len(confidence), np.nan, np.float32)
    for number, (span, measures) in enumerate(
        zip(finished.tally.spans, finished.tally.steps, strict=True), 1
    ):
        steps[span.first_token : span.end_token] = number
        shares[span.first_token : span.end_token] = measures.token_shares
    text, ends, _ = finished.split
    return {
        "id": finished.trace["id"],
        "step": steps,
        "token": np.array([text[start:end] for start, end in pairwise([0, *ends])], object),
        "logprob": confidence[:, 0].copy(),
        "entropy": -confidence[:, 1],
        "energy_share": shares,
    }


def token_table(rows: list[Row]) -> pa.Table:
    """`Rows.tokens`, with a row for each token."""
    owners = np.repeat(np.arange(len(rows)), [len(row["token"]) for row in rows])
    columns = {
        name: pa.array(np.concatenate([row[name] for row in rows] or [[]])) for name in TOKEN_COLUMNS[1:]
    }
    return pa.table({"id": pa.array([row["id"] for row in rows]).take(owners), **columns})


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
