"""Choose among several answers to a question, in the ways that the re-sampling experiment compares."""

import pandas as pd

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
    return f"Again from {start}"


def vote(answers: pd.DataFrame, weighted: bool = False) -> bool:
    """Whether the winning answer is right. A tie goes to the earliest, and no answer has no vote."""
    answers = answers[answers["answer"] != ""]
    weights = (1 - answers["p_wrong"]).fillna(0) if weighted else pd.Series(1, answers.index)
    totals = weights.groupby(answers["answer"]).transform("sum")
    return bool(len(answers) and answers["correct"][totals.idxmax()])


def outcomes(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """From `resample`'s `table`: for each strategy, whether each question ends `right`, and its `tokens`."""

    def outcome(answers: pd.DataFrame, weighted: bool = False) -> pd.DataFrame:
        rows = [
            {"problem_id": question, "right": vote(own, weighted), "tokens": own["n_tokens"].sum()}
            for question, own in answers.groupby("problem_id")
        ]
        return pd.DataFrame(rows)

    strategies = dict(list(table.groupby("strategy", sort=False)))
    whole = strategies.pop(FROM_START)
    return {
        ONE: outcome(whole[whole["draw"] == 0]),
        **{again(name): outcome(answers) for name, answers in strategies.items()},
        MAJORITY: outcome(whole),
        WEIGHTED: outcome(whole, weighted=True),
    }
