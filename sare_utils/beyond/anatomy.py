"""What does energy measure? The experiments that need the model again, each stored as a table of the run."""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sare_utils.beyond import other_measures
from sare_utils.beyond.untrained import untrained_states
from sare_utils.columns import OUTLIER_COLUMNS, Row
from sare_utils.model import engine, geometry
from sare_utils.model.energies import Layers, measure_steps
from sare_utils.model.engine.jobs import Activations, Transcript
from sare_utils.model.generation import prompt_form
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.measurement import as_stored, split_response, transcript_of
from sare_utils.progress import Progress
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import Run
from sare_utils.text import prompts
from sare_utils.text.steps import token_ends

log = logging.getLogger(__name__)
QUESTION = "A farmer has two fields. One holds 12 cows, and one holds 7. How many cows does she have?"
SENTENCE = "Step 1: Identify the number of cows {words} first field, which is {number}."
# Four wordings of one true step, and two false steps.
VARIANTS = (("in the", 12), ("on the", 12), ("in a", 12), ("in that", 12), ("in the", 47), ("in that", 47))
_ENERGIES = ("energy", *OUTLIER_COLUMNS, "depth_profile")


class _Trace(NamedTuple):
    id: str
    transcript: Transcript
    steps: dict[int, np.ndarray]  # the places of each measured step's tokens in the response


def ensure_anatomy(run: Run, n: int, load: Callable[[str | None, str | None], LanguageModel]) -> None:
    """Store each of the tables that the run lacks for its first `n` measured traces.

    The null models cost a pass each, and so take only the first half of those.
    """
    traces = run.traces[run.traces["unmeasured"] == ""].head(n)
    half, generation = traces.head(ceil(n / 2)), run.manifest["generation"]
    experiments = {
        "minimal_pairs": (traces, lambda lm, _: minimal_pairs(lm)),
        "other_measures": (traces, _other_measures),
        "shuffled": (half, _shuffled),
        "untrained": (half, _untrained),
    }
    for table, (wanted, experiment) in experiments.items():
        if wanted.empty or _covers(run.extra(table), wanted):
            continue
        log.info("Studying %s: %s", run.label, table.replace("_", " "))
        lm = load(generation["dtype"], generation["revision"])
        with torch.inference_mode():
            rows = experiment(lm, _as_read(lm, wanted, run.steps))
        with (folder := RunFolder(run.path)).writing():
            folder.put(table, rows.astype(dict.fromkeys(rows.select_dtypes("floating"), "float32")))


def _covers(stored: pd.DataFrame | None, traces: pd.DataFrame) -> bool:
    return stored is not None and ("id" not in stored or bool(traces["id"].isin(stored["id"]).all()))


def _as_read(lm: LanguageModel, traces: pd.DataFrame, steps: pd.DataFrame) -> list[_Trace]:
    """With the very tokens and steps that the run measured."""
    found = []
    for index, trace in enumerate(traces.to_dict("records")):
        own, transcript = steps[steps["id"] == trace["id"]], transcript_of(lm, index, trace)
        offsets = list(zip(own["start"], own["end"], strict=True))
        spans = as_stored(split_response(lm, transcript.response, "lines"), offsets).alignment.spans
        places = {
            number: np.arange(span.first_token, span.end_token)
            for number, span, energy in zip(own["step"], spans, own["energy"], strict=True)
            if np.isfinite(energy)
        }
        found.append(_Trace(trace["id"], transcript, places))
    return found


def _read(
    lm: LanguageModel, traces: Sequence[_Trace], measure: Callable[[_Trace, Tensor], list[Row]]
) -> list[Row]:
    """The rows that `measure` makes of each trace's (tokens, L + 2, d) hidden states, in order."""
    found: dict[int, list[Row]] = {}
    engine.engine_name(lm)  # its self-check may speak, and should do so above the bar
    with Progress("Measuring", len(traces)) as progress:

        def on_read(transcript: Transcript, activations: Activations) -> None:
            found[transcript.row] = measure(traces[transcript.row], activations.states)
            progress.add_tokens(len(transcript.response))
            progress.update()

        engine.read(lm, [trace.transcript for trace in traces], on_read)
    return [row for place in sorted(found) for row in found[place]]


def _energies(trace: _Trace, states: Tensor) -> list[Row]:
    measured = measure_steps(states.cpu(), list(trace.steps.values()), {})
    return [
        {"id": trace.id, "step": number} | {name: step.columns[name] for name in _ENERGIES}
        for number, step in zip(trace.steps, measured, strict=True)
    ]


def minimal_pairs(lm: LanguageModel) -> pd.DataFrame:
    """A row for each variant of one sentence, read as the first step of an answer to the paper's prompt."""
    turn = prompts.user_turn(QUESTION, "number", prompt_form(lm, "auto"))
    prompt, traces = lm.chat_prompt([{"role": "user", "content": turn}], lm.thinking["off"]), []
    for index, (words, number) in enumerate(VARIANTS):
        text = SENTENCE.format(words=words, number=number)
        transcript = transcript_of(lm, index, {"prompt": prompt, "response": text})
        traces.append(_Trace(text, transcript, {1: np.arange(len(transcript.response))}))

    def measure(trace: _Trace, states: Tensor) -> list[Row]:
        states, ids = states.cpu(), trace.transcript.response
        (step,), text = measure_steps(states, [trace.steps[1]], {}), lm.decode(ids)
        norms = states[:, Layers(lm.n_layers).numbered[1:]].float().norm(dim=-1).T
        ratios = geometry.norm_ratios(norms[None], torch.tensor([len(ids)]))[0]  # (L, tokens)
        words, number = VARIANTS[trace.transcript.row]
        return [
            {"text": trace.id, "words": words, "is_true": number == 12}
            | {name: step.columns[name] for name in _ENERGIES}
            | {
                "tokens": [text[start:end] for start, end in pairwise([0, *token_ends(ids, lm.decode)])],
                "energy_shares": step.token_shares,
                "largest_token": int(ratios.amax(0).argmax()),
                "largest_at_layer": int(ratios.amax(1).argmax()) + 1,
            }
        ]

    return pd.DataFrame(_read(lm, traces, measure))


def _other_measures(lm: LanguageModel, traces: Sequence[_Trace]) -> pd.DataFrame:
    numbered = Layers(lm.n_layers).numbered[1:]

    def measure(trace: _Trace, states: Tensor) -> list[Row]:
        outputs = states[:, 1:-1].transpose(0, 1)
        exits = other_measures.exit_layers(lm.lens, outputs)
        steps = [states[tokens][:, numbered].transpose(0, 1).cpu() for tokens in trace.steps.values()]
        spectra = other_measures.layer_spectra(steps)
        return [
            {"id": trace.id, "step": number, "spectra": spectrum, "exit_layers": exits[tokens]}
            | {"token_jsd": other_measures.token_jsd(lm.lens, outputs[:, tokens])}
            | other_measures.gram_measures(layers.double())
            for (number, tokens), layers, spectrum in zip(trace.steps.items(), steps, spectra, strict=True)
        ]

    rows = pd.DataFrame(_read(lm, traces, measure))
    clusters = other_measures.cluster_jsd(np.stack(rows.pop("spectra").tolist()))
    return rows.assign(**clusters)


def _shuffled(lm: LanguageModel, traces: Sequence[_Trace]) -> pd.DataFrame:
    """Each step keeps its own tokens, in a random order. The prompt stays as it is."""

    def shuffle(trace: _Trace) -> _Trace:
        ids, rng = np.array(trace.transcript.response), np.random.default_rng(trace.transcript.row)
        for tokens in trace.steps.values():
            ids[tokens] = rng.permutation(ids[tokens])
        return trace._replace(transcript=trace.transcript._replace(response=ids.tolist()))

    return pd.DataFrame(_read(lm, [shuffle(trace) for trace in traces], _energies))


def _untrained(lm: LanguageModel, traces: Sequence[_Trace]) -> pd.DataFrame:
    found = {
        transcript.row: _energies(traces[transcript.row], states)
        for transcript, states in untrained_states(lm, [trace.transcript for trace in traces])
    }
    return pd.DataFrame([row for place in sorted(found) for row in found[place]])
