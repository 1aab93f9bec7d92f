"""The paper's claims, each as a statistic, a control and a rule, and the verdicts that runs give them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from sare_utils.analysis import effect_sizes, paper_tables
from sare_utils.analysis.detection import CONFIDENCES, DUMMY, Cases, detect
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.paper_protocol import Protocol
from sare_utils.analysis.ranking import (
    FEW,
    RESAMPLES,
    Estimate,
    Ranking,
    mean_draws,
    require_both_classes,
    summarise,
)
from sare_utils.analysis.state_words import state_guesses
from sare_utils.analysis.states import find_states
from sare_utils.errors import CannotCompute
from sare_utils.store.run import Run

SUPPORTED, PARTLY, OPEN, AGAINST = "Supported", "Partly supported", "No clear evidence", "Evidence against"
UNTESTABLE = "Not testable with these runs"


class Finding(NamedTuple):
    """Draws of a statistic, of its control, and of the statistic once step length is taken out."""

    ours: np.ndarray
    control: np.ndarray
    beyond_length: np.ndarray | None = None


def _constant(value: float) -> np.ndarray:
    return np.full(1 + RESAMPLES, value)


class Evidence:
    """What one run says of each claim. A run that cannot say raises `CannotCompute`."""

    def __init__(self, run: Run, analysis: Analysis) -> None:
        self.run, self.analysis = run, analysis

    @cached_property
    def steps(self) -> pd.DataFrame:
        steps = effect_sizes.measured_steps(self.run)
        if (traces := steps["id"].nunique()) < 2 * FEW:
            raise CannotCompute(f"it needs {2 * FEW} measured traces, and has {traces}")
        return find_states(steps, self.analysis.K)

    @cached_property
    def ranking(self) -> Ranking:
        cases = Cases(self.run.traces, self.run.steps)
        require_both_classes(cases.wrong, FEW)
        return detect(cases, self.analysis, controls=False)

    def _both_ways(self, statistic: Callable[[pd.DataFrame, str], np.ndarray], chance: float) -> Finding:
        return Finding(
            statistic(self.steps, "energy"), _constant(chance), statistic(self.steps, "energy_beyond_length")
        )

    @cached_property
    def non_uniform(self) -> Finding:
        return self._both_ways(
            effect_sizes.share_between_states, (self.analysis.K - 1) / (len(self.steps) - 1)
        )

    @cached_property
    def extremes(self) -> Finding:
        if self.analysis.K < 3:
            raise CannotCompute("it needs three states")
        return self._both_ways(effect_sizes.extremes_at_the_ends, effect_sizes.extremes_by_chance(self.steps))

    @cached_property
    def low_endings(self) -> Finding:
        ranking = effect_sizes.low_energy(
            effect_sizes.last_steps(self.steps), ["energy", "energy_beyond_length"]
        )
        require_both_classes(ranking.wrong, FEW)
        return Finding(ranking.draws("energy"), _constant(0.5), ranking.draws("energy_beyond_length"))

    @cached_property
    def roles(self) -> Finding:
        right = state_guesses(self.steps)
        return Finding(
            *(effect_sizes.mean_of(self.steps, right[clue]) for clue in ("words", "tokens so far"))
        )

    @cached_property
    def against_baselines(self) -> Finding:
        return Finding(self.ranking.draws("SARE + count"), mean_draws(map(self.ranking.draws, CONFIDENCES)))

    @cached_property
    def count_gain(self) -> Finding:
        return Finding(self.ranking.draws("SARE + count"), self.ranking.draws("SARE"))

    @cached_property
    def zeros(self) -> Finding:
        if self.run.dataset != "strategyqa":
            raise CannotCompute("it needs a run on StrategyQA")
        split = Protocol(self.run.traces, self.run.steps, self.analysis.K).split()
        require_both_classes(split.wrong, FEW)
        return Finding(mean_draws(map(split.f1_draws, CONFIDENCES)), split.f1_draws(DUMMY))


Test = Callable[[Sequence[Evidence]], tuple[Finding, list[str]]]


def _mean_over_runs(name: str) -> Test:
    def test(evidence: Sequence[Evidence]) -> tuple[Finding, list[str]]:
        found, reason = {}, CannotCompute("there are no runs")
        for each in evidence:
            try:
                found[each.run.label] = getattr(each, name)
            except CannotCompute as error:
                reason = error
        if not found:
            raise reason
        ours, control, beyond = zip(*found.values(), strict=True)
        adjusted = None if beyond[0] is None else mean_draws(beyond)
        return Finding(mean_draws(ours), mean_draws(control), adjusted), list(found)

    return test


def _model_ranges(evidence: Sequence[Evidence]) -> tuple[Finding, list[str]]:
    """Mean energy's ratio between the highest and lowest model, and between datasets within a model."""
    cells = {(each.run.model, each.run.dataset): each for each in evidence if each.run.steps["energy"].any()}
    models = sorted({model for model, _ in cells})
    datasets = sorted({name for _, name in cells if all((model, name) in cells for model in models)})
    if len(models) < 2 or not datasets:
        raise CannotCompute("it needs two models on one dataset")
    grid = [[cells[model, name] for name in datasets] for model in models]
    means = np.array([[effect_sizes.mean_of(e.steps, e.steps["energy"]) for e in row] for row in grid])
    by_model = means.mean(1)
    finding = Finding(by_model.max(0) / by_model.min(0), (means.max(1) / means.min(1)).mean(0))
    return finding, [each.run.label for row in grid for each in row]


class Claim(NamedTuple):
    title: str
    page: str
    printed: str  # the paper's own figure
    unit: str
    statistic: str
    control: str
    test: Test
    rule: str = "be above the control"
    excess: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.subtract  # above 0 where the claim holds


class Verdict(NamedTuple):
    word: str
    ours: Estimate | None = None
    control: Estimate | None = None
    beyond_length: Estimate | None = None
    runs: Sequence[str] = ()
    reason: str = ""


def claims() -> list[Claim]:
    f1 = paper_tables.scores(1, 2, 3)
    matched = (f1["SARE + count"] >= f1[CONFIDENCES].max(axis=1)).sum()
    gain = (f1["SARE + count"] - paper_tables.scores(5, 6, 7)["SARE"]).mean()
    middles = [sum(ends) / 2 for ends in paper_tables.ENERGY_RANGES.values()]
    zero = f1.xs("StrategyQA", level="dataset")[CONFIDENCES].to_numpy().mean()
    shown = "Figures 1 to 3, with no number"
    return [
        Claim(
            "Energy is highly non-uniform across states", "04_profiles", shown,
            "Share of variance", "the share of energy's variance that lies between states",
            "random states; the bar is 0.06 higher",
            _mean_over_runs("non_uniform"), "be over 0.06 above the control, a medium effect by convention",
            lambda ours, control: ours - control - 0.06,
        ),
        Claim(
            "Finding 1: the first and last states hold the extremes", "04_profiles", shown,
            "Share of extremes",
            "how often the highest or lowest mean energy falls in the first or last state",
            "shuffled energies", _mean_over_runs("extremes"),
        ),
        Claim(
            "Finding 2: wrong answers end on less energy", "04_profiles", shown,
            "AUROC", "the AUROC of low energy in the last step", "chance",
            _mean_over_runs("low_endings"),
        ),
        Claim(
            "Finding 3: each model has its own range", "04_profiles",
            f"Mid-ranges differ {max(middles) / min(middles):.1f}-fold",
            "Ratio", "mean energy in the highest model over that in the lowest", "between datasets",
            _model_ranges,
        ),
        Claim(
            "States are semantic roles", "03_states", "Examples, with no number",
            "Told by words", "how often a step's words tell its state", "tokens so far",
            _mean_over_runs("roles"),
        ),
        Claim(
            "SARE matches or beats confidence", "05_detection", f"By F1, in {matched} of {len(f1)} cells",
            "AUROC", "the AUROC of SARE with the token count", "confidence scores",
            _mean_over_runs("against_baselines"), "be no more than 0.02 below the mean of the four scores",
            lambda ours, control: ours - control + 0.02,
        ),
        Claim(
            "The token count adds to SARE", "06_ablations", f"Mean F1 changes by {gain:z.3f}",
            "AUROC", "the AUROC of SARE with the token count", "SARE alone", _mean_over_runs("count_gain"),
        ),
        Claim(
            "Confidence scores zero on StrategyQA", "05_detection", f"F1 of {zero:.3f}",
            "F1", "the four confidence scores' mean F1, by the paper's protocol", "flag everything",
            _mean_over_runs("zeros"), "be under 0.05", lambda ours, control: 0.05 - ours,
        ),
    ]  # fmt: skip


def judge(claim: Claim, evidence: Sequence[Evidence]) -> Verdict:
    """A claim is supported if its rule holds over the whole 95% interval, with and without step length."""
    try:
        found, runs = claim.test(evidence)
    except CannotCompute as reason:
        return Verdict(UNTESTABLE, reason=str(reason))

    def excess(draws: np.ndarray) -> Estimate:
        shared = min(len(draws), len(found.control))
        return summarise(claim.excess(draws[:shared], found.control[:shared]))

    margin, beyond = excess(found.ours), found.beyond_length
    word = SUPPORTED if margin.low > 0 else AGAINST if margin.high < 0 else OPEN
    if word == SUPPORTED and beyond is not None and excess(beyond).low <= 0:
        word = PARTLY
    adjusted = None if beyond is None else summarise(beyond)
    return Verdict(word, summarise(found.ours), summarise(found.control), adjusted, runs)
