"""Whether a step's words, or its place in the trace, tell its reasoning state."""

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from sare_utils.errors import CannotCompute


def words_in(steps: pd.DataFrame, stop_words: str | None = None) -> tuple[object, np.ndarray]:
    """Which words each of the `steps` holds, as a sparse matrix, and the words that are its columns.

    Digits are left out, since `Step 3:` would give a step's place away. So are words in under three steps,
    and with `stop_words="english"` the commonest English ones.
    """
    counter = CountVectorizer(token_pattern=r"\b[^\W\d_]{2,}\b", binary=True, min_df=3, stop_words=stop_words)
    try:
        return counter.fit_transform(steps["text"]).astype(float), counter.get_feature_names_out()
    except ValueError as error:
        raise CannotCompute("no word occurs in three steps") from error


def named_right(steps: pd.DataFrame, classifier: object, clue: object) -> np.ndarray:
    """Whether a `classifier` names the state of each of the `steps`, given its row of `clue`.

    Each step is named by a copy of the classifier that was trained on other questions.
    """
    states, questions = steps["state"].to_numpy(), steps["problem_id"].to_numpy()
    if len(set(questions)) < 10 or len(set(states)) < 2:
        raise CannotCompute("it needs 10 questions and 2 states")
    return cross_val_predict(classifier, clue, states, groups=questions, cv=GroupKFold(5)) == states


def state_guesses(steps: pd.DataFrame) -> pd.DataFrame:
    """The `steps`, with whether each one's state is named right `by_words`, and `by_count` of tokens."""
    words, _ = words_in(steps)
    tree = DecisionTreeClassifier(max_leaf_nodes=max(2, steps["state"].nunique()), random_state=0)
    return steps.assign(
        by_words=named_right(steps, RidgeClassifier(alpha=10), words),
        by_count=named_right(steps, tree, steps[["tokens_so_far"]]),
    )
