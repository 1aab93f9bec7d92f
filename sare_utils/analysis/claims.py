"""The paper's claims. Each is a statistic, a control and a rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from sare_utils.analysis import findings, paper_tables
from sare_utils.analysis.findings import Finding
from sare_utils.analysis.methods import CONFIDENCES, Method
from sare_utils.analysis.ranking import FEW
from sare_utils.store.run import Run

_TRACES = f"a run with {2 * FEW} measured traces"
_ANSWERS = f"a run with {FEW} right and {FEW} wrong answers"
_NO_NUMBER = "Figures 1 to 3, with no number"


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One of the paper's claims: what to show of it, and how it is tested."""

    title: str
    chapter: str  # the one that tests it
    printed: str  # the paper's own figure
    unit: str
    statistic: str
    control: str
    rule: str = "be above the control"
    needs: str

    evidence: str  # the attribute of a run's `Evidence` that `find` takes
    find: Callable[..., Finding]
    dataset: str | None = None  # if the claim is about just one
    combine: Callable[[Mapping[Run, Finding]], tuple[Finding, list[Run]]] = findings.mean_over_runs
    excess: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.subtract  # above 0 where the claim holds


@cache
def claims() -> dict[str, Claim]:
    """Every claim that the book tests, by its key."""
    f1 = paper_tables.scores(1, 2, 3)
    matched = (f1[Method.SARE_AND_COUNT] >= f1[CONFIDENCES].max(axis=1)).sum()
    gain = (f1[Method.SARE_AND_COUNT] - paper_tables.scores(5, 6, 7)[Method.SARE]).mean()
    middles = [(low + high) / 2 for low, high in paper_tables.ENERGY_RANGES.values()]
    zero = f1.xs("StrategyQA", level="dataset")[CONFIDENCES].to_numpy().mean()
    return {
        "non_uniform": Claim(
            title="Energy is highly non-uniform across states",
            chapter="04_profiles",
            printed=_NO_NUMBER,
            unit="Share of variance",
            statistic="the share of energy's variance that lies between states",
            control="random states, with the bar 0.06 higher",
            rule="be over 0.06 above the control, a medium effect by convention",
            needs=_TRACES,
            evidence="steps",
            find=findings.non_uniform,
            excess=lambda ours, control: ours - control - 0.06,
        ),
        "extremes": Claim(
            title="Finding 1: the first and last states hold the extremes",
            chapter="04_profiles",
            printed=_NO_NUMBER,
            unit="Share of extremes",
            statistic="how often the highest or lowest mean energy falls in the first or last state",
            control="shuffled energies",
            needs=f"{_TRACES} and three states",
            evidence="steps",
            find=findings.extremes,
        ),
        "low_endings": Claim(
            title="Finding 2: wrong answers end on less energy",
            chapter="04_profiles",
            printed=_NO_NUMBER,
            unit="AUROC",
            statistic="the AUROC of low energy in the last step",
            control="chance",
            needs=_ANSWERS,
            evidence="steps",
            find=findings.low_endings,
        ),
        "model_ranges": Claim(
            title="Finding 3: each model has its own range",
            chapter="04_profiles",
            printed=f"Mid-ranges differ {max(middles) / min(middles):.1f}-fold",
            unit="Ratio",
            statistic="mean energy in the highest model over that in the lowest",
            control="between datasets",
            needs=f"two models on one dataset and one of them on another, with {2 * FEW} traces each",
            evidence="steps",
            find=findings.mean_energy,
            combine=findings.between_models,
        ),
        "roles": Claim(
            title="States are semantic roles",
            chapter="03_states",
            printed="Examples, with no number",
            unit="Share named from words",
            statistic="how often a classifier that sees only a step's words names its state",
            control="named from the tokens so far",
            needs=f"{_TRACES} and two states",
            evidence="guesses",
            find=findings.roles,
        ),
        "against_confidence": Claim(
            title="SARE matches or beats confidence",
            chapter="05_detection",
            printed=f"By F1, in {matched} of {len(f1)} cells",
            unit="AUROC",
            statistic="the AUROC of SARE with the token count",
            control="confidence scores",
            rule="be no more than 0.02 below the mean of the four scores",
            needs=_ANSWERS,
            evidence="ranking",
            find=findings.against_confidence,
            excess=lambda ours, control: ours - control + 0.02,
        ),
        "count_gain": Claim(
            title="The token count adds to SARE",
            chapter="06_ablations",
            printed=f"Mean F1 changes by {gain:z.3f}",
            unit="AUROC",
            statistic="the AUROC of SARE with the token count",
            control="SARE alone",
            needs=_ANSWERS,
            evidence="ranking",
            find=findings.count_gain,
        ),
        "zeros": Claim(
            title="Confidence scores zero on StrategyQA",
            chapter="05_detection",
            printed=f"F1 of {zero:.3f}",
            unit="F1",
            statistic="the four confidence scores' mean F1, by the paper's protocol",
            control="flag everything",
            rule="be under 0.05",
            needs=f"a run on StrategyQA with {FEW} right and {FEW} wrong answers",
            evidence="split",
            find=findings.zeros,
            dataset="strategyqa",
            excess=lambda ours, control: 0.05 - ours,
        ),
    }
