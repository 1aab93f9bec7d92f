"""The paper's claims. Each is a statistic, a control and a rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from sare_utils.analysis import findings, paper_tables
from sare_utils.analysis.findings import Findings
from sare_utils.analysis.methods import CONFIDENCES, Method
from sare_utils.analysis.ranking import FEW

_TRACES = f"a run with {2 * FEW} measured traces"
_ANSWERS = f"a run with {FEW} right and {FEW} wrong answers"
_NO_NUMBER = "Figures 1 to 3, with no number"


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One of the paper's claims: what to show of it, and how it is tested.

    It holds where the statistic is above its *bar*: the control plus the `allowance`.
    """

    title: str
    chapter: str  # the one that tests it
    printed: str  # the paper's own figure
    unit: str
    statistic: str
    control: str
    allowance: float = 0
    needs: str
    digits: int = 2

    evidence: str  # the attribute of a run's `Evidence` that `find` takes
    find: Callable[..., Findings]
    compares_models: bool = False  # `find` also takes other models' evidence on the same dataset

    @property
    def rule(self) -> str:
        """What the statistic must do."""
        if self.allowance > 0:
            return f"be over {self.allowance} above the control"
        if self.allowance < 0:
            return f"be less than {-self.allowance} below the control"
        return "be above the control"


@cache
def claims() -> dict[str, Claim]:
    """Every claim that the book tests, by its key."""
    f1 = paper_tables.scores(1, 2, 3)
    confidence = f1[CONFIDENCES].max(axis=1)
    matched = (f1[Method.SARE_AND_COUNT] >= confidence).sum()
    beaten = (paper_tables.scores(5, 6, 7)[Method.SARE] > confidence.clip(f1[Method.TOKEN_COUNT])).sum()
    lows, highs = zip(*paper_tables.ENERGY_RANGES.values(), strict=True)
    widths = [high - low for low, high in paper_tables.ENERGY_RANGES.values()]
    return {
        "non_uniform": Claim(
            title="Energy is highly non-uniform across kinds of step",
            chapter="04_profiles",
            printed=_NO_NUMBER,
            unit="Share of variance",
            statistic="the share of energy's variance that lies between kinds of step",
            control="random groups",
            allowance=0.06,  # a medium effect, by convention
            needs=_TRACES,
            digits=3,
            evidence="steps",
            find=findings.non_uniform,
        ),
        "phases": Claim(
            title="Energy jumps between phases",
            chapter="04_profiles",
            printed=_NO_NUMBER,
            unit="Ratio of jumps",
            statistic="energy's mean jump at a change of reasoning state, over its mean jump within one",
            control="equal jumps",
            needs=f"{_TRACES}, {FEW} changes of reasoning state and {FEW} moves within one",
            evidence="steps",
            find=findings.phases,
        ),
        "roles": Claim(
            title="Reasoning states are semantic roles",
            chapter="03_states",
            printed="Examples, with no number",
            unit="Share named right",
            statistic="how often a step's words and the token count together name its reasoning state",
            control="the token count alone",
            allowance=0.02,
            needs=f"{_TRACES} and two reasoning states",
            digits=3,
            evidence="guesses",
            find=findings.roles,
        ),
        "extremes": Claim(
            title="The first and last stages hold the extremes",
            chapter="04_profiles",
            printed=_NO_NUMBER,
            unit="Share of extremes",
            statistic="how often a trace's highest or lowest energy lies in its first or last stage",
            control="chance",
            needs=f"{_TRACES} of three steps or more",
            evidence="steps",
            find=findings.extremes,
        ),
        "low_endings": Claim(
            title="Wrong traces end on less energy",
            chapter="04_profiles",
            printed=_NO_NUMBER,
            unit="AUROC",
            statistic="the chance that a wrong trace has less energy near its end than a right one",
            control="chance",
            needs=_ANSWERS,
            evidence="steps",
            find=findings.low_endings,
        ),
        "model_ranges": Claim(
            title="Models differ in their range of energy",
            chapter="04_profiles",
            printed=f"Widths differ up to {max(widths) / min(widths):.1f}-fold",
            unit="Ratio of widths",
            statistic="the width of one model's range of energy over another's",
            control="traces shuffled between the models",
            needs=f"{_TRACES}, and another model's on the same dataset",
            evidence="steps",
            find=findings.model_ranges,
            compares_models=True,
        ),
        "scale": Claim(
            title=f"Energies span {min(lows):g} to {max(highs):g}",
            chapter="04_profiles",
            printed=f"{min(lows):g} to {max(highs):g}, over three models",
            unit="Mean energy",
            statistic="the mean energy of a step",
            control="the least that the paper prints",
            needs=_TRACES,
            evidence="steps",
            find=findings.scale,
        ),
        "against_confidence": Claim(
            title="SARE matches or beats confidence",
            chapter="05_detection",
            printed=f"By F1, in {matched} of {len(f1)} cells",
            unit="AUROC",
            statistic="the AUROC of SARE with the token count",
            control="the mean of the four confidence scores",
            allowance=-0.02,
            needs=f"{_ANSWERS}, on which SARE or confidence is clearly above chance",
            digits=3,
            evidence="rankings",
            find=findings.against_confidence,
        ),
        "beyond_surface": Claim(
            title="Geometry tells more than surface signals",
            chapter="05_detection",
            printed=f"By F1, above every baseline in {beaten} of {len(f1)} cells",
            unit="AUROC",
            statistic="the AUROC of length, confidence and SARE together",
            control="length and confidence alone",
            needs=_ANSWERS,
            digits=3,
            evidence="rankings",
            find=findings.beyond_surface,
        ),
    }
