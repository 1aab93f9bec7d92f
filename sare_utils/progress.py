"""Tell the user how far a stage has come, and what it skipped. It is plain text, so Jupyter shows it."""

import logging
import sys
import time
from collections.abc import Sequence
from math import inf

from tqdm import tqdm

from sare_utils.columns import Row

log = logging.getLogger(__name__)


class Progress(tqdm):
    """Counts traces, and guesses from `most_each` how many tokens are left."""

    monitor_interval = 0

    def __init__(self, label: str, traces: int, most_each: float = inf) -> None:
        self.most_each = most_each
        self.tokens, self.began = 0, time.monotonic()
        is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
        super().__init__(
            desc=label,
            total=traces,
            miniters=0,
            mininterval=0.5 if is_live else 15,  # a log gets a line for each update
            bar_format="{desc} {bar:16} {n}/{total} traces{postfix}",
        )

    def add_tokens(self, count: int) -> None:
        self.tokens += count
        self.update(0)

    @property
    def format_dict(self) -> dict[str, object]:
        rate = self.tokens / max(time.monotonic() - self.began, 1e-6)
        # Many traces are written at once, so the finished ones alone would promise too much.
        left = (self.total - self.n) * min(self.tokens / max(self.n, 1), self.most_each / 2)
        wait = self.format_interval(left / max(rate, 1e-6)) if self.n or self.tokens > 8 * self.total else "?"
        return {**super().format_dict, "postfix": f"{rate:,.0f} tokens/s, {wait} left"}


def report_gaps(traces: Sequence[Row]) -> None:
    skipped: dict[str, list[str]] = {}
    for trace in traces:
        if trace["unmeasured"]:
            skipped.setdefault(trace["unmeasured"], []).append(repr(trace["id"]))
    for reason, ids in skipped.items():
        listed = ", ".join(ids[:5]) + (", ..." if ids[5:] else "")
        log.warning("%d of %d traces have no energies: %s (id %s).", len(ids), len(traces), reason, listed)
    if undefined := sum(trace["undefined_steps"] for trace in traces):
        log.warning("%d steps have no energy: CKA is undefined for one token or constant states.", undefined)
