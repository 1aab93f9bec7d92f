"""Is a question worded like a detector's training questions? It takes no model to tell."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import HashingVectorizer

BUCKETS = 2**15
_UNSEEN = 0.1  # the count of an n-gram that no training question holds


class Wording(NamedTuple):
    """How many of the distinct training `questions` hold each hashed character 4-gram."""

    counts: np.ndarray  # (BUCKETS,)
    questions: int

    def rarity(self, questions: Iterable[str]) -> np.ndarray:
        """The mean inverse document frequency of each question's distinct 4-grams."""
        return _mean_idf(_ngrams(questions), self.counts, self.questions)


def fit_wording(questions: Iterable[str]) -> tuple[Wording, np.ndarray]:
    """Also each distinct question's rarity among the others, which is what a new one's would be."""
    ngrams = _ngrams(sorted(set(questions)))
    counts, total = ngrams.sum(axis=0).astype(int), ngrams.shape[0]
    return Wording(counts, total), _mean_idf(ngrams, (counts - 1).clip(0), total - 1)


def _mean_idf(ngrams: csr_array, counts: np.ndarray, total: int) -> np.ndarray:
    return ngrams @ np.log((total + 1) / (counts + _UNSEEN)) / ngrams.sum(axis=1)


def _ngrams(questions: Iterable[str]) -> csr_array:
    hasher = HashingVectorizer(
        analyzer="char",
        ngram_range=(4, 4),
        preprocessor=_masked,
        n_features=BUCKETS,
        binary=True,
        norm=None,
        alternate_sign=False,
    )
    return csr_array(hasher.transform(questions))


def _masked(question: str) -> str:
    """Letter case, spacing and which numbers it holds say nothing of a question's kind."""
    return " ".join(re.sub(r"\d+", "0", question).casefold().split()).ljust(4, "_")
