"""What the steps of a state say, and whether that or their place tells the state."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from sare_utils.errors import CannotCompute


def _words(steps: pd.DataFrame, stop_words: Any) -> tuple[Any, np.ndarray]:
    """Which words each step holds. Digits are left out, since `Step 3:` would give its place away."""
    counter = CountVectorizer(token_pattern=r"\b[^\W\d_]{2,}\b", binary=True, min_df=3, stop_words=stop_words)
    try:
        return counter.fit_transform(steps["text"]).astype(float), counter.get_feature_names_out()
    except ValueError as error:
        raise CannotCompute("no word occurs in three steps") from error


def typical_words(steps: pd.DataFrame, top: int = 4) -> dict[int, list[str]]:
    """For each state, the words that are most standard errors more common in it than in all steps."""
    held, words = _words(steps, "english")
    rates, typical = np.asarray(held.mean(0))[0], {}
    for state, rows in steps.groupby("state").indices.items():
        excess = (np.asarray(held[rows].mean(0))[0] - rates) / np.sqrt(rates * (1 - rates) + 1e-9)
        typical[int(state)] = [
            words[at] for at in np.argsort(-excess, kind="stable")[:top] if excess[at] > 1e-3
        ]
    return typical


def state_guesses(steps: pd.DataFrame) -> pd.DataFrame:
    """Whether each step's state is guessed right, out of fold, from its words or from the tokens so far."""
    states, questions = steps["state"].to_numpy(), steps["problem_id"].to_numpy()
    if len(set(questions)) < 10 or len(set(states)) < 2:
        raise CannotCompute("it needs 10 questions and 2 states")
    clues = {
        "words": (RidgeClassifier(alpha=10), _words(steps, None)[0]),
        "tokens so far": (
            DecisionTreeClassifier(max_leaf_nodes=len(set(states)), random_state=0),
            steps[["tokens_so_far"]].to_numpy(),
        ),
    }
    right = {
        name: cross_val_predict(model, clue, states, groups=questions, cv=GroupKFold(5)) == states
        for name, (model, clue) in clues.items()
    }
    return pd.DataFrame(right | {"commonest state": states == np.bincount(states).argmax()}, steps.index)
