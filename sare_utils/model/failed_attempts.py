"""Keep count of the attempts that gave no final answer, so that a resumed run does not write them again."""

from collections.abc import Iterable

from sare_utils.columns import Row


class FailedAttempts:
    """`stored` are rows that `take` gave earlier. An attempt's draws are seeded, so it would fail again."""

    def __init__(self, stored: Iterable[Row] = ()) -> None:
        self.latest: dict[str, int] = {}
        self.cut_off_at_first: set[str] = set()  # the traces whose first attempt hit the token limit
        self.unsaved: list[Row] = []
        for row in stored:
            self._count(row)

    def add(self, trace: str, attempt: int, finish_reason: str) -> None:
        row = {"id": f"{trace}/{attempt}", "trace": trace, "attempt": attempt, "finish_reason": finish_reason}
        self._count(row)
        self.unsaved.append(row)

    def next_attempt(self, trace: str) -> int:
        return self.latest.get(trace, 0) + 1

    def take(self) -> list[Row]:
        rows, self.unsaved = self.unsaved, []
        return rows

    def _count(self, row: Row) -> None:
        self.latest[row["trace"]] = max(row["attempt"], self.latest.get(row["trace"], 0))
        if row["attempt"] == 1 and row["finish_reason"] == "length":
            self.cut_off_at_first.add(row["trace"])
