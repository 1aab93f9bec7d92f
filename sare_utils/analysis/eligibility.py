"""Which runs can test a claim about reasoning: those in which the model reasons, and does not just guess."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from sare_utils.store.manifest import is_scored
from sare_utils.store.run import Run

MOST_COPYING = 0.1
COPIED_WORDS = 8
# The share of each benchmark's split that has its commonest gold answer. Shared runs hold no golds.
COMMONEST_GOLD = {
    "gsm8k": 0.030,
    "math": 0.029,
    "csqa": 0.209,
    "strategyqa": 0.515,
    "hotpotqa": 0.031,
    "musique": 0.014,
}


class Eligibility(NamedTuple):
    """Shares of a run's traces, each NaN if it does not apply, and why the run does not count, if so."""

    right: float
    guessing: float  # what answering without reading the question would get right
    copying: float
    objection: str


@lru_cache(32)  # every claim asks
def eligibility(run: Run) -> Eligibility:
    """Whether a `run`'s model is clearly above guessing, and seldom copies the prompt's worked example.

    The traces of a scored file were picked by someone, so their share of right answers is not judged.
    """
    known, copying, objections = run.traces.dropna(subset="correct"), _copying(run), []
    right, guessing = known["correct"].astype(float).mean(), float("nan")
    if len(known) and "templates" in run.manifest and not is_scored(run.manifest):
        guessing = _guessing(known, run.dataset)
        if binomtest(int(known["correct"].sum()), len(known)).proportion_ci().low <= guessing:
            objections.append("is not clearly above guessing")
    if copying >= MOST_COPYING:
        objections.append("often copies the worked example")
    return Eligibility(right, guessing, copying, " and ".join(objections))


def eligible(runs: Iterable[Run]) -> list[Run]:
    """Those `runs` that verdicts rest on."""
    return [run for run in runs if not eligibility(run).objection]


def _guessing(traces: pd.DataFrame, dataset: str) -> float:
    """The better of always giving the commonest gold answer, and a blind choice among the options."""
    if dataset in COMMONEST_GOLD:
        return COMMONEST_GOLD[dataset]
    # A shared copy has neither golds nor options, but its right answers stand in for some golds.
    golds = traces["gold"] if "gold" in traces else traces["answer"][traces["correct"].astype(bool)]
    commonest = max(golds.astype(str).str.casefold().value_counts(), default=0) / len(traces)
    options = traces["choices"].map(len).clip(1) if "choices" in traces else np.inf
    blind = (traces["kind"] == "boolean") / 2 + (traces["kind"] == "choice") / options
    return max(commonest, blind.mean())


def _copying(run: Run) -> float:
    """The share of traces that repeat `COPIED_WORDS` words in a row from a step of the worked example."""
    prompts = "\n".join(run.manifest.get("templates", {}).values())
    copies = set().union(*map(_phrases, re.findall(r"^Step \d+:(.*)", prompts, re.MULTILINE)))
    if not copies or is_scored(run.manifest):
        return float("nan")
    return run.traces["response"].map(lambda text: not copies.isdisjoint(_phrases(text))).mean()


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.casefold())
    return set(zip(*(words[start:] for start in range(COPIED_WORDS)), strict=False))
