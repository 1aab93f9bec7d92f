"""The ways to spend tokens that the re-sampling experiment compares, and how each turns out."""

import numpy as np
import pandas as pd

from sare_utils.beyond.voting import best_answers

SAMPLES = 3  # every strategy's budget, in whole samples
# Where to write a trace again from, by the keys of a stored experiment.
FROM_START, FROM_LOWEST, FROM_RANDOM, FROM_SUSPECT = (
    "the start",
    "the lowest-energy step",
    "a random step",
    "our suspect step",
)
ONE, MAJORITY, WEIGHTED = "One sample", "Majority vote", "Vote weighted by p_wrong"


def again(start: str) -> str:
    """The key in `outcomes` of writing again from that `start`."""
    return f"From {start}"


def outcomes(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """From `resample`'s `table`: for each strategy, whether each question ends `right`, and its `tokens`."""

    def outcome(answers: pd.DataFrame, weighted: bool = False) -> pd.DataFrame:
        chosen = best_answers(answers, answers["p_wrong"] if weighted else np.nan).set_index("problem_id")
        tokens = answers.groupby("problem_id")["n_tokens"].sum()
        return pd.DataFrame({"right": chosen["correct"], "tokens": tokens}, tokens.index).reset_index()

    strategies = dict(list(table.groupby("strategy", sort=False)))
    whole = strategies.pop(FROM_START)
    return {
        ONE: outcome(whole[whole["draw"] == 0]),
        **{again(name): outcome(answers) for name, answers in strategies.items()},
        MAJORITY: outcome(whole),
        WEIGHTED: outcome(whole, weighted=True),
    }
