"""The tables that the paper prints."""

from collections.abc import Mapping

import pandas as pd

from sare_utils.analysis.methods import CONFIDENCES, Method
from sare_utils.locations import SOURCES
from sare_utils.store.run import Run

_METHODS = {
    "SARE": Method.SARE_AND_COUNT,
    "SARE (no token count)": Method.SARE,
    "Token": Method.TOKEN_COUNT,
    "LogProb": Method.LOG_PROBABILITY,
    "NegEnt": Method.ENTROPY,
    "NegPerp": Method.PERPLEXITY,
    "SelfCert": Method.SELF_CERTAINTY,
}


# The ranges of energy in Finding 3, and the dataset that each of Figures 1-3 shows.
ENERGY_RANGES = {"LLaMA-3.2-3B": (2.0, 7.0), "Gemma-3-4B": (10.0, 27.5), "Phi-4-mini": (6.0, 18.0)}
FIGURE_OF = {"gsm8k": 1, "hotpotqa": 2, "strategyqa": 3}
DOMAINS = {
    "gsm8k": "maths",
    "math": "maths",
    "csqa": "commonsense",
    "strategyqa": "commonsense",
    "hotpotqa": "multi-hop",
    "musique": "multi-hop",
}


def accuracy() -> pd.DataFrame:
    """Table 4: `n` and `percent_correct`, by model and dataset, in the paper's order."""
    return pd.read_csv(SOURCES / "data" / "paper_accuracy.csv", index_col=["model", "dataset"])


def scores(*tables: int) -> pd.DataFrame:
    """The `tables` with these numbers, of 1-3 and 5-10, by model and dataset. A column is a `Method`."""
    printed = pd.read_csv(SOURCES / "data" / "paper_scores.csv")
    printed = printed[printed["table"].isin(tables)]
    wide = printed.pivot_table("value", ["model", "dataset"], "method", sort=False)
    return wide.filter(_METHODS).rename(columns=_METHODS).rename_axis(columns=None)


def error_rates() -> pd.Series:
    """The share of wrong answers in Table 4, by model and dataset."""
    return 1 - accuracy()["percent_correct"] / 100


def with_dummy(*tables: int) -> pd.DataFrame:
    """`scores` of these `tables`, and what flagging every answer gets: F1 2e / (1 + e), or AUPRC e."""
    e = error_rates()
    is_auprc = min(tables) >= 8
    table = scores(*tables)
    table[Method.FLAG_EVERYTHING] = e if is_auprc else 2 * e / (1 + e)
    return table


def beside_printed(ours: Mapping[Run, pd.Series], *tables: int) -> pd.DataFrame:
    """`ours`, a row of scores for each run, above the paper's `tables`, in the paper's order."""
    printed = {number: with_dummy(number) for number in tables}
    first = printed[tables[0]]
    order = [*first.index.get_level_values("dataset"), *(run.dataset_title for run in ours)]
    models = [run.model_title for run in ours]
    runs = sorted(ours, key=lambda run: (models.index(run.model_title), order.index(run.dataset_title)))
    rows = {(f"Ours: {run.model_title}", run.dataset_title): ours[run][first.columns] for run in runs}
    for number, table in printed.items():
        rows |= {
            (f"The paper's Table {number}: {model}", name): row for (model, name), row in table.iterrows()
        }
    return pd.DataFrame(rows).T


def observations() -> dict[str, str]:
    """What the printed tables show by themselves: a sentence for each topic."""
    f1, auprc = with_dummy(1, 2, 3), with_dummy(8, 9, 10)
    lead = f1[Method.SARE_AND_COUNT] - f1[Method.FLAG_EVERYTHING]
    gain = f1[Method.SARE_AND_COUNT] - scores(5, 6, 7)[Method.SARE]
    nonzero = auprc[auprc[Method.LOG_PROBABILITY] > 0]
    above = (auprc[Method.SARE_AND_COUNT] > auprc[Method.FLAG_EVERYTHING]).sum()
    below = (nonzero[Method.LOG_PROBABILITY] < nonzero[Method.FLAG_EVERYTHING]).sum()
    flagging = f1.xs("StrategyQA", level="dataset")[Method.FLAG_EVERYTHING]
    zero = pd.concat([f1, auprc]).xs("StrategyQA", level="dataset")[CONFIDENCES].max(axis=None)
    return {
        "dummy": f"SARE's F1 is within 0.02 of flagging every answer in {(lead.abs() <= 0.02).sum()} of "
        f"{len(lead)} cells. Its largest lead is {lead.max():.3f}, for {' on '.join(lead.idxmax())}.",
        "signal": f"SARE's AUPRC is above chance in {above} of {len(auprc)} cells, "
        "so there may be a real signal that F1 hides.",
        "count": f"The token count raises F1 in {(gain > 0).sum()} cells, lowers it in {(gain < 0).sum()}, "
        f"and leaves {(gain == 0).sum()} as they were.",
        "zeros": f"On StrategyQA, the confidence scores' F1 and AUPRC are printed as {zero:.3f}. A threshold "
        f"that flags every answer gets an F1 of {flagging.min():.2f} to {flagging.max():.2f} there, and no "
        "ranking has an AUPRC of zero when wrong answers exist.",
        "sign": f"Outside StrategyQA, log-probability's AUPRC is below chance in "
        f"{below} of {len(nonzero)} cells. "
        "A useful confidence would give that if its sign were not reversed to mean *wrong*.",
    }
