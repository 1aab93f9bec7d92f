"""The rivals that learn from labels and share nothing with our stack: a linear probe, and TF-IDF."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

from sare_utils.analysis.detection import Splits
from sare_utils.analysis.methods import Method
from sare_utils.beyond.stacking import on_one_thread


def probe(states: np.ndarray, wrong: np.ndarray, train: np.ndarray, inner: Splits) -> np.ndarray:
    """Every trace's chance of being wrong, by a logistic regression on the `states` of rows `train`."""
    scaled = StandardScaler().fit(states[train]).transform(states)
    return _tuned(LogisticRegression(max_iter=500), [1e4, 1e3, 1e2], scaled, wrong, train, inner)


def word_counts(traces: pd.DataFrame) -> dict[Method, list[sparse.csr_matrix]]:
    """For each control that reads only text, the counts of words, signs and their pairs in each text."""
    counts = {}
    for column in ("question", "response"):
        if column in traces and (texts := traces[column].fillna("")).str.strip().any():
            counts[column] = CountVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2)).fit_transform(
                texts
            )
    if len(counts) < 2:
        return {}
    return {Method.QUESTION_WORDS: [counts["question"]], Method.ALL_WORDS: list(counts.values())}


def tf_idf(
    counts: list[sparse.csr_matrix], wrong: np.ndarray, train: np.ndarray, inner: Splits
) -> np.ndarray:
    """As `probe`, on the `counts` of the terms that two or more of the traces `train` hold."""
    parts = []
    for terms in counts:
        common = terms[:, terms[train].getnnz(axis=0) >= 2]
        known = common if common.shape[1] else terms
        parts.append(TfidfTransformer(sublinear_tf=True).fit(known[train]).transform(known))
    logistic = LogisticRegression(solver="newton-cg")
    return _tuned(logistic, [10, 1, 0.1], sparse.hstack(parts, format="csr"), wrong, train, inner)


@on_one_thread
def _tuned(
    logistic: LogisticRegression,
    penalties: list[float],
    inputs: np.ndarray,
    wrong: np.ndarray,
    train: np.ndarray,
    inner: Splits,
) -> np.ndarray:
    search = GridSearchCV(logistic, {"alpha": penalties}, scoring="neg_brier_score", cv=inner)
    return search.fit(inputs[train], wrong[train]).predict_proba(inputs)[:, 1]
