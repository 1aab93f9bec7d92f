"""The verdict that each model's runs give each of the paper's claims."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from sare_utils.analysis.claims import claims
from sare_utils.analysis.detection import Cases, detect
from sare_utils.analysis.eligibility import eligibility, eligible
from sare_utils.analysis.energies import TREATMENTS, has_energy, how_to_add, measured_steps
from sare_utils.analysis.judging import UNTESTABLE, Reading, readings_of
from sare_utils.analysis.options import Analysis, FeatureFunction
from sare_utils.analysis.ranking import Ranking
from sare_utils.analysis.state_words import state_guesses
from sare_utils.analysis.states import find_states
from sare_utils.columns import Row
from sare_utils.errors import CannotCompute, SareError
from sare_utils.store.comparing import Measured, as_runs, by_model, first_samples, told_apart
from sare_utils.store.run import Run

COLUMNS = [
    "model",
    "claim",
    "value",
    "low",
    "high",
    "control",
    "verdict",
    "key",
    "bar",
    "margin",
    "margin_low",
    "margin_high",
    "level",
    "reading",
    "runs",
    "runs_for",
    "runs_against",
    "note",
]


class Evidence:
    """What the claims need of one run, each computed when it is first asked for."""

    def __init__(self, run: Run, analysis: Analysis) -> None:
        self.run, self.analysis = run, analysis

    @cached_property
    def steps(self) -> pd.DataFrame:
        return find_states(measured_steps(self.run, self.analysis), self.analysis.K, self.analysis.clusterer)

    @cached_property
    def guesses(self) -> pd.DataFrame:
        return state_guesses(self.steps)

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        cases = Cases(self.run.traces, self.run.steps, analysis=self.analysis)
        return {treatment: detect(cases.treated(treatment)) for treatment in TREATMENTS}


class Judgement(NamedTuple):
    """One claim, by its `key`, on one model. The first of the `readings` decides."""

    key: str
    model: str
    readings: list[Reading]
    why_untestable: str = ""

    @property
    def verdict(self) -> str:
        return self.readings[0].verdict if self.readings else UNTESTABLE

    def row(self) -> Row:
        """Its row of `verdicts`."""
        claim = claims()[self.key]
        row = {"model": self.model, "claim": claim.title, "key": self.key, "verdict": self.verdict}
        if not self.readings:
            return row | {
                "reading": "",
                "runs": 0,
                "runs_for": 0,
                "runs_against": 0,
                "note": self.why_untestable,
            }
        reading = self.readings[0]
        value, control, margin = reading.test
        return row | {
            "value": value.value,
            "low": value.low,
            "high": value.high,
            "control": control,
            "bar": control + claim.allowance,
            "margin": margin.value,
            "margin_low": margin.low,
            "margin_high": margin.high,
            "level": reading.level,
            "reading": reading.name,
            "runs": len(reading.by_run),
            "runs_for": len(reading.runs_for),
            "runs_against": len(reading.runs_against),
            "note": reading.note,
        }


def verdicts(
    runs: Measured | Iterable[Measured],
    analysis: Analysis | None = None,
    *,
    features: FeatureFunction | None = None,
    clusterer: Any = None,
    only: Collection[str] | None = None,
) -> pd.DataFrame:
    """Test each of the paper's claims on one run or several, as the book's front page does.

    `analysis` chooses the method, and `features` and `clusterer` replace its own. There is a row for each
    `model` and `claim`, with the statistic's `value`, its 95% interval from `low` to `high`, the `control`
    and the `verdict`. Models are never pooled. `only` keeps the claims with these keys.
    """
    if unknown := sorted(set(only or ()) - set(claims())):
        raise SareError(f"There is no claim {unknown[0]}. The claims are: {', '.join(claims())}.")
    analysis = (analysis or Analysis()).using(features=features, clusterer=clusterer)
    chosen = told_apart(map(first_samples, as_runs(runs)))
    for run in chosen:
        if not has_energy(run.steps, analysis.energy):
            raise SareError(
                f"{run.label} has no energy named {analysis.energy}. {how_to_add(analysis.energy)}"
            )
    evidence = {run: Evidence(run, analysis) for run in chosen}

    def judged(key: str) -> list[Judgement]:
        return judge(key, chosen, lambda run: getattr(evidence[run], claims()[key].evidence))

    keys = [key for key in claims() if only is None or key in only]
    return pd.DataFrame([each.row() for key in keys for each in judged(key)], columns=COLUMNS)


def judge(
    key: str, runs: Sequence[Run], evidence_of: Callable[[Run], Any], **definitions: Any
) -> list[Judgement]:
    """The claim with that `key`, for each model of the `runs`. `definitions` go to its `find`."""
    claim, evidence, found = claims()[key], {}, {}
    for run in eligible(runs):
        with suppress(CannotCompute):
            evidence[run] = evidence_of(run)
    for run, own in evidence.items():
        if claim.compares_models:
            peers = [
                peer for peer in evidence if peer.dataset == run.dataset and peer.checkpoint != run.checkpoint
            ]
            definitions["others"] = {peer.model_title: evidence[peer] for peer in reversed(peers)}
        with suppress(CannotCompute):
            found[run] = claim.find(own, **definitions)

    judgements = []
    for model, of_model in by_model(dict.fromkeys(runs)).items():
        readings = readings_of({run: found[run] for run in of_model if run in found}, claim.allowance)
        if eligible(of_model):
            reason = f"It needs {claim.needs}."
        else:
            reason = " ".join(f"On {run.dataset_title} it {eligibility(run).objection}." for run in of_model)
        judgements.append(Judgement(key, model, readings, "" if readings else reason))
    return judgements
