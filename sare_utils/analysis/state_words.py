"""Whether a step's words tell more of its reasoning state than the count of tokens so far does."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold

from sare_utils.errors import CannotCompute


def words_in(steps: pd.DataFrame, stop_words: str | None = None) -> tuple[csr_matrix, np.ndarray]:
    """Which words each of the `steps` holds, as a sparse matrix, and the words that are its columns.

    Digits are left out, since `Step 3:` would give a step's place away. So are words in under three steps,
    and with `stop_words="english"` the commonest English ones.
    """
    counter = CountVectorizer(token_pattern=r"\b[^\W\d_]{2,}\b", binary=True, min_df=3, stop_words=stop_words)
    try:
        return counter.fit_transform(steps["text"]).astype(float), counter.get_feature_names_out()
    except ValueError as error:
        raise CannotCompute("no word occurs in three steps") from error


def question_folds(steps: pd.DataFrame) -> list[tuple[np.ndarray, np.ndarray]]:
    """Training and test rows of the `steps` for five folds, which keep each question's steps together."""
    if steps["problem_id"].nunique() < 10:
        raise CannotCompute("it needs 10 questions")
    folds = list(GroupKFold(5).split(steps, groups=steps["problem_id"]))
    if any(steps["state"].iloc[train].nunique() < 2 for train, _ in folds):
        raise CannotCompute("it needs 2 reasoning states")
    return folds


def state_guesses(steps: pd.DataFrame) -> pd.DataFrame:
    """The `steps`, with whether each one's reasoning state is named right, on questions not trained on.

    `by_count` is from the tokens so far. `by_both` adds a correction from the step's words. Fitted to
    what the count leaves over, the words cost next to nothing where they know nothing.
    """
    words, states = words_in(steps)[0], steps["state"].to_numpy()
    count = np.log(steps[["tokens_so_far"]].to_numpy(float))
    by_count, by_both = np.empty((2, len(steps)), bool)
    for train, test in question_folds(steps):
        first = LogisticRegression(alpha=0.01, solver="newton-cholesky").fit(count[train], states[train])
        chances = first.predict_proba(count)
        errors = (states[:, None] == first.classes_) - chances
        corrected = chances + Ridge(alpha=30).fit(words[train], errors[train]).predict(words)
        by_count[test] = (first.classes_[chances.argmax(axis=1)] == states)[test]
        by_both[test] = (first.classes_[corrected.argmax(axis=1)] == states)[test]
    return steps.assign(by_count=by_count, by_both=by_both)
