"""The tables that the paper prints."""

import pandas as pd

from sare_utils.locations import SOURCES

_METHODS = {
    "SARE": "SARE + count",
    "SARE (no token count)": "SARE",
    "Token": "Token count",
    "LogProb": "Log-probability",
    "NegEnt": "Entropy",
    "NegPerp": "Perplexity",
    "SelfCert": "Self-certainty",
}


def accuracy() -> pd.DataFrame:
    """Table 4: `n` and `percent_correct`, by model and dataset."""
    return pd.read_csv(SOURCES / "data" / "paper_accuracy.csv", index_col=["model", "dataset"]).sort_index()


def scores(*tables: int) -> pd.DataFrame:
    """Some of Tables 1-3 and 5-10, by model and dataset, under this book's names for the methods."""
    printed = pd.read_csv(SOURCES / "data" / "paper_scores.csv")
    wide = printed[printed["table"].isin(tables)].pivot(
        index=["model", "dataset"], columns="method", values="value"
    )
    return wide.filter(_METHODS).rename(columns=_METHODS).rename_axis(columns=None)


def error_rates() -> pd.Series:
    return 1 - accuracy()["percent_correct"] / 100
