"""Speculative decoding by prompt lookup: guess a sequence's next tokens from where it last said the same.

When few sequences are left, a pass has room for free. Each guess is checked against the token that
the sampler draws at its position, so guessing changes how fast a trace comes, and never what it says.
"""

import numpy as np


class Drafter:
    def __init__(self) -> None:
        self.seen: list[int] = []
        self.after: dict[tuple[int, ...], int] = {}  # a run of tokens -> the index that followed it last

    def guess(self, tokens: np.ndarray, most: int) -> list[int]:
        seen, indexed = self.seen, len(self.seen)
        seen += tokens[indexed:].tolist()
        for index in range(max(indexed, 4), len(seen)):
            for length in (2, 4):
                self.after[tuple(seen[index - length : index])] = index
        # A longer match earns a longer guess.
        for length, trust in ((4, 8), (2, 2)):
            if (start := self.after.get(tuple(seen[-length:]))) is not None:
                return seen[start : start + min(most, trust)]
        return []
