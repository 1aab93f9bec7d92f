"""Tell the user how far a stage has come, and what it skipped. It is plain text, so Jupyter shows it."""

import logging
import sys
import time
from collections.abc import Sequence
from math import inf

from tqdm import tqdm

from sare_utils.columns import Row

log = logging.getLogger(__name__)
_FEW_TRACES = 4


class Progress(tqdm):
    """Counts `traces`, and estimates the time that is left.

    `most_each` is the limit on a response's tokens, where responses are written in a batch.
    `prompt_tokens` is how many tokens of prompts `add_prompt_tokens` will be told of in all.
    """

    monitor_interval = 0

    def __init__(
        self, label: str, traces: int, most_each: float = inf, prompt_tokens: int = 0, shown: bool = True
    ) -> None:
        self.most_each, self.prompt_tokens = most_each, prompt_tokens
        self.tokens = self.prefilled = self.in_flight = 0
        self.began = self.pass_began = time.monotonic()
        # Of the passes that read no prompt, which alone tell how fast responses are written.
        self.decode_tokens, self.decode_seconds, self.pass_has_prompts = 0, 0.0, False
        is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
        super().__init__(
            desc=label,
            total=traces,
            disable=not shown,
            miniters=0,
            mininterval=0.5 if is_live else 15,  # a log gets a line for each update
            bar_format="{desc} {bar:16} {n}/{total} traces{postfix}",
        )

    def add_prompt_tokens(self, count: int) -> None:
        """A pass has read `count` tokens of prompts. Call it before that pass's `add_tokens`."""
        self.prefilled += count
        self.pass_has_prompts |= count > 0
        self.update(0)

    def add_tokens(self, count: int) -> None:
        """A pass has written, or measured, `count` tokens of responses."""
        now = time.monotonic()
        if not self.pass_has_prompts:
            self.decode_tokens += count
            self.decode_seconds += now - self.pass_began
        self.pass_began, self.pass_has_prompts = now, False
        self.tokens, self.in_flight = self.tokens + count, count
        self.update(0)

    def seconds_left(self) -> float | None:
        """None until there is something to go on."""
        tokens_left = self._tokens_left()
        if tokens_left is None or not self.tokens + self.prefilled:
            return None
        elapsed = time.monotonic() - self.began
        per_token = per_prompt_token = elapsed / (self.tokens + self.prefilled)
        if self.decode_tokens:
            per_token = self.decode_seconds / self.decode_tokens
            per_prompt_token = max(0, elapsed - per_token * self.tokens) / max(self.prefilled, 1)
        unfinished = 1 - self.n / max(self.total, 1)
        prompts_left = min(max(0, self.prompt_tokens - self.prefilled), unfinished * self.prompt_tokens)
        return tokens_left * per_token + prompts_left * per_prompt_token

    def _tokens_left(self) -> float | None:
        traces_left = self.total - self.n
        if self.most_each == inf:
            return traces_left * self.tokens / self.n if self.n else None
        # The traces in flight hold tokens too, and are about half written.
        in_flight = min(self.in_flight, traces_left)
        length = self.tokens / max(self.n + in_flight / 2, 1)
        # The first to finish are the shortest, so the limit is the better guide until a few have.
        trust = self.n / (self.n + _FEW_TRACES)
        length = trust * length + (1 - trust) * max(length, self.most_each / 2)
        at_most = traces_left * self.most_each
        return min(at_most, max(self.total * length - self.tokens, traces_left * length / 4))

    @property
    def format_dict(self) -> dict[str, object]:
        elapsed, left = max(time.monotonic() - self.began, 1e-6), self.seconds_left()
        if self.prompt_tokens and not self.decode_tokens and not self.n:
            pace = f"reading prompts at {self.prefilled / elapsed:,.0f} tokens/s"
        else:
            pace = f"{self.tokens / elapsed:,.0f} tokens/s"
        wait = "?" if left is None else self.format_interval(left)
        return {**super().format_dict, "postfix": f"{pace}, {wait} left"}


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
