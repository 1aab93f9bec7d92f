"""The verdict that some runs give each of the paper's claims."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sare_utils.analysis.bootstrap import Estimate, summarise
from sare_utils.analysis.claims import Claim, claims
from sare_utils.analysis.detection import Cases, detect
from sare_utils.analysis.energies import has_energy, how_to_add, measured_steps
from sare_utils.analysis.findings import Finding
from sare_utils.analysis.options import Analysis, FeatureFunction
from sare_utils.analysis.paper_protocol import Protocol, Split
from sare_utils.analysis.ranking import Ranking
from sare_utils.analysis.state_words import state_guesses
from sare_utils.analysis.states import find_states
from sare_utils.columns import Row
from sare_utils.errors import CannotCompute, SareError
from sare_utils.store.comparing import Measured, as_runs, by_model, first_samples, told_apart
from sare_utils.store.run import Run

SUPPORTED, PARTLY, OPEN, AGAINST = "Supported", "Partly supported", "No clear evidence", "Evidence against"
UNTESTABLE = "Not testable with these runs"
ALL_MODELS = "all models"
COLUMNS = [
    "model",
    "claim",
    "value",
    "low",
    "high",
    "control",
    "verdict",
    "key",
    "control_low",
    "control_high",
    "beyond_length",
    "beyond_length_low",
    "beyond_length_high",
    "runs",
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
    def ranking(self) -> Ranking:
        return detect(Cases(self.run.traces, self.run.steps, analysis=self.analysis), controls=False)

    @cached_property
    def split(self) -> Split:
        return Protocol(self.run.traces, self.run.steps, self.analysis).split()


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
    and the `verdict`. With several models, a further row, for "all models", pools their runs.
    `only` keeps the claims with these keys.
    """
    analysis = (analysis or Analysis()).using(features=features, clusterer=clusterer)
    chosen = told_apart(map(first_samples, as_runs(runs)))
    for run in chosen:
        if not has_energy(run.steps, analysis.energy):
            raise SareError(
                f"{run.label} has no energy named {analysis.energy}. {how_to_add(analysis.energy)}"
            )
    evidence = {run: Evidence(run, analysis) for run in chosen}

    def rows_for(key: str) -> list[Row]:
        return judge(key, chosen, lambda run: getattr(evidence[run], claims()[key].evidence))

    keys = [key for key in claims() if only is None or key in only]
    return pd.DataFrame([row for key in keys for row in rows_for(key)], columns=COLUMNS)


def judge(key: str, runs: Sequence[Run], evidence_of: Callable[[Run], Any], **definitions: Any) -> list[Row]:
    """The rows of `verdicts` for the claim with that `key`. `definitions` go to its `find`."""
    claim, found = claims()[key], {}
    for run in runs:
        if claim.dataset in (None, run.dataset):
            with suppress(CannotCompute):
                found[run] = claim.find(evidence_of(run), **definitions)
    groups = {model: list(own) for model, own in by_model(dict.fromkeys(runs)).items()}
    if len(groups) > 1:
        groups[ALL_MODELS] = list(runs)
    return [
        {"model": model, "claim": claim.title, "key": key}
        | _verdict(claim, {run: found[run] for run in own if run in found})
        for model, own in groups.items()
    ]


def _verdict(claim: Claim, found: Mapping[Run, Finding]) -> Row:
    """A claim is supported if its rule holds over the whole 95% interval, with and without step length."""
    try:
        finding, runs = claim.combine(found)
    except CannotCompute:
        return {"verdict": UNTESTABLE, "runs": 0}

    def excess(draws: np.ndarray) -> Estimate:
        shared = min(len(draws), len(finding.control))
        return summarise(claim.excess(draws[:shared], finding.control[:shared]))

    margin = excess(finding.ours)
    if margin.high < 0:
        word = AGAINST
    elif not margin.low > 0:
        word = OPEN
    elif finding.beyond_length is not None and excess(finding.beyond_length).low <= 0:
        word = PARTLY
    else:
        word = SUPPORTED

    ours = summarise(finding.ours)
    row = {"verdict": word, "runs": len(runs), "value": ours.value, "low": ours.low, "high": ours.high}
    for name, draws in {"control": finding.control, "beyond_length": finding.beyond_length}.items():
        if draws is not None:
            value, low, high, _ = summarise(draws)
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
    return row
