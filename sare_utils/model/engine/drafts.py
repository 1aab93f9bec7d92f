"""Guesses at a sequence's next tokens, from where it last said the same thing.

When few sequences are left, a pass has room for free. Each guess is checked against the token that
the sampler draws at its position, so guessing changes how fast a trace comes, and never what it says.
"""


class Drafter:
    def __init__(self) -> None:
        self.after: dict[tuple[int, ...], int] = {}  # a run of tokens -> the index that followed it last
        self.indexed = 0

    def guess(self, tokens: list[int], most: int) -> list[int]:
        for index in range(max(self.indexed, 4), len(tokens)):
            for length in (2, 4):
                self.after[tuple(tokens[index - length : index])] = index
        self.indexed = len(tokens)
        # A longer match earns a longer guess.
        for length, trust in ((4, 8), (2, 2)):
            if (start := self.after.get(tuple(tokens[-length:]))) is not None:
                return tokens[start : start + min(most, trust)]
        return []
