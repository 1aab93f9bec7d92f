"""Is a question written like a detector's training questions? It takes no model to tell."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_UNSEEN = 0.1  # the count of a bigram that no training question holds


class Wording(NamedTuple):
    """How many of the distinct training `questions` hold each character bigram."""

    counts: dict[str, int]
    questions: int

    def rarity(self, question: str, is_counted: bool = False) -> float:
        """The mean inverse document frequency of its bigrams. One that `is_counted` is left out first."""
        holding = np.array([self.counts.get(bigram, 0) - is_counted for bigram in _bigrams(question)])
        return float(np.log((self.questions - is_counted + 1) / (holding + _UNSEEN)).mean())


def fit_wording(questions: Iterable[str]) -> tuple[Wording, np.ndarray]:
    """Also each distinct question's rarity among the others, which is what a new one's would be."""
    distinct = sorted(set(questions))
    counts = Counter(bigram for question in distinct for bigram in _bigrams(question))
    wording = Wording(dict(sorted(counts.items())), len(distinct))
    return wording, np.array([wording.rarity(question, is_counted=True) for question in distinct])


def _bigrams(question: str) -> list[str]:
    """Capitalised words and numbers are masked: a rare name says nothing of a question's kind."""
    masked = re.sub(r"\d+", "0", re.sub(r"(?<!\\)\b[A-Z][a-z]+\b", "_", question))
    return sorted(set(map("".join, pairwise(" ".join(masked.casefold().split()).ljust(2, "_")))))
