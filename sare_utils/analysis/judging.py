"""From what a model's runs say of a claim, to one verdict."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sare_utils.analysis.bootstrap import Estimate, clear, mean_draws, summarise
from sare_utils.analysis.energies import (
    AS_DEFINED,
    BEYOND_LENGTH,
    RANKS,
    TREATMENTS,
    WITHOUT_EITHER,
    WITHOUT_OUTLIERS,
)
from sare_utils.analysis.findings import Finding, Findings
from sare_utils.store.run import Run

SUPPORTED, OPEN, AGAINST = "Supported", "No clear evidence", "Evidence against"
OUTLIERS, LENGTH = "Depends on outliers", "Depends on length"
OUTLIERS_AND_LENGTH, DATASET = "Depends on outliers and length", "Depends on the dataset"
DEPENDS = (OUTLIERS, LENGTH, OUTLIERS_AND_LENGTH, DATASET)
UNTESTABLE = "Not testable with these runs"
MEANINGS = {
    SUPPORTED: "The claim clearly holds, however outliers and length are treated.",
    OUTLIERS: "The result changes when a few outlying steps are tamed.",
    LENGTH: "The result changes when length is taken out.",
    OUTLIERS_AND_LENGTH: "The result changes with the treatment of outliers, and with that of length.",
    DATASET: "It clearly holds on some datasets, and clearly fails on others.",
    OPEN: "It neither clearly holds nor clearly fails, and no treatment makes it hold.",
    AGAINST: "It clearly fails, and no treatment of outliers or length turns that round.",
    UNTESTABLE: "No run of this model is fit to test it.",
}
HOLDS, FAILS, UNCLEAR = "clearly holds", "clearly fails", "is unclear"
# The pairs of treatments that differ only in outliers, and only in length.
_PAIRS = {
    OUTLIERS: [(AS_DEFINED, RANKS), (AS_DEFINED, WITHOUT_OUTLIERS)],
    LENGTH: [(AS_DEFINED, BEYOND_LENGTH), (WITHOUT_OUTLIERS, WITHOUT_EITHER)],
}


class Test(NamedTuple):
    """A statistic and its control. The `margin` over the bar decides: the claim holds above 0."""

    value: Estimate
    control: float
    margin: Estimate

    @property
    def outcome(self) -> str:
        return HOLDS if self.margin.low > 0 else FAILS if self.margin.high < 0 else UNCLEAR


@dataclass(frozen=True)
class Reading:
    """One way to read a claim, tested on one model."""

    name: str
    level: float  # of the margins' intervals
    treated: dict[str, Test]  # the mean over the runs, by treatment
    by_run: dict[Run, Test]  # of energy as defined
    runs_for: list[Run]
    runs_against: list[Run]

    @property
    def test(self) -> Test:
        return self.treated[AS_DEFINED]

    @property
    def verdict(self) -> str:
        standing = {treatment: self._standing(test) for treatment, test in self.treated.items()}
        causes = [
            cause
            for cause, pairs in _PAIRS.items()
            if any(standing[one] != standing[other] for one, other in pairs if other in standing)
        ]
        if causes:
            return causes[0] if len(causes) == 1 else OUTLIERS_AND_LENGTH
        if self.runs_for and self.runs_against:
            return DATASET
        return {HOLDS: SUPPORTED, FAILS: AGAINST, UNCLEAR: OPEN}[self.test.outcome]

    def _standing(self, test: Test) -> tuple[bool, bool]:
        """Whether a treatment makes the claim hold, and whether it turns a clear failure round."""
        return test.outcome == HOLDS, self.test.outcome == FAILS and test.margin.value > 0

    @property
    def note(self) -> str:
        """The reason for the verdict, as a sentence or two."""
        others: dict[str, list[str]] = {}
        for treatment, test in self.treated.items():
            if test.outcome != self.test.outcome:
                way, (_, is_turned) = TREATMENTS[treatment], self._standing(test)
                if is_turned and test.outcome == UNCLEAR:
                    way += " (where the estimate passes the bar)"
                others.setdefault(test.outcome, []).append(way)
        if others:
            changes = " ".join(f"It {outcome} {', or '.join(ways)}." for outcome, ways in others.items())
            note = f"With energy as defined, the claim {self.test.outcome}. {changes}"
        elif len(self.treated) > 1:
            note = f"The claim {self.test.outcome}, however outliers and length are treated."
        else:
            note = f"The claim {self.test.outcome}."
        if len(self.by_run) == 1:
            return note
        sides = {"holds": self.runs_for, "fails": self.runs_against}
        clearly = [
            f"{side} on {_listed([run.dataset_title for run in runs])}"
            for side, runs in sides.items()
            if runs
        ]
        if not clearly:
            return f"{note} No dataset is clear by itself."
        return f"{note} Dataset by dataset, it clearly {', and '.join(clearly)}."


def readings_of(found: Mapping[Run, Findings], allowance: float) -> list[Reading]:
    """Each reading that one model's runs have `found`, with the kindest to the paper first.

    Taking the kindest of several tests calls for Holm's correction, whose first step widens the intervals.
    """
    names = list(dict.fromkeys(name for own in found.values() for name in own))
    level = 1 - 0.05 / max(len(names), 1)

    def tested(findings: list[Finding]) -> Test:
        ours, control = (mean_draws(draws) for draws in zip(*findings, strict=True))
        return Test(summarise(ours), float(control[0]), summarise(ours - control - allowance, level=level))

    alone = {(name, run): tested([own[name][AS_DEFINED]]) for run, own in found.items() for name in own}
    clear_alone = clear({place: test.margin for place, test in alone.items()})
    readings = []
    for name in names:
        own = [each[name] for each in found.values() if name in each]
        by_run = {run: test for (reading, run), test in alone.items() if reading == name}
        # A model's only run is its mean, which has been tested already.
        counted = [run for run in by_run if len(by_run) == 1 or (name, run) in clear_alone]
        reading = Reading(
            name=name,
            level=level,
            treated={treatment: tested([each[treatment] for each in own]) for treatment in own[0]},
            by_run=by_run,
            runs_for=[run for run in counted if by_run[run].outcome == HOLDS],
            runs_against=[run for run in counted if by_run[run].outcome == FAILS],
        )
        readings.append(reading)
    return sorted(readings, key=_kindness, reverse=True)


def _kindness(reading: Reading) -> tuple[bool, bool, bool, bool, float]:
    """Supported is kindest, then holding somewhere, then not failing, and last comes the clearer margin."""
    holds_somewhere = any(test.outcome == HOLDS for test in reading.treated.values())
    margin = reading.test.margin
    return (
        reading.verdict == SUPPORTED,
        holds_somewhere or reading.verdict == DATASET,
        reading.test.outcome != FAILS,
        reading.verdict != AGAINST,
        margin.value / max(margin.high - margin.low, 1e-12),
    )


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
