"""Tell the user how far a stage has come, and what it skipped. It is plain text, so Jupyter shows it."""

import logging
import sys
import time
from collections import deque
from collections.abc import Sequence
from math import inf

from tqdm import tqdm

from sare_utils.columns import Row

log = logging.getLogger(__name__)
_FEW_TRACES = 4
_RECENT_PASSES = 100


class Retries:
    """The traces that are being written again, and how many more tokens all such retries should take."""

    def __init__(self) -> None:
        self.attempts_left: dict[int, int] = {}  # by trace, with the attempt in flight
        self.tokens = 0  # written so far in retries
        self._traces = self._allowed = self._failures = self._failed_tokens = self._rescued = 0

    def add_failure(self, trace: int, tokens: int, attempts_left: int) -> None:
        """An attempt of so many `tokens` gave no final answer."""
        self._traces += trace not in self.attempts_left
        self._failures, self._failed_tokens = self._failures + 1, self._failed_tokens + tokens
        self.attempts_left[trace], self._allowed = attempts_left, max(self._allowed, attempts_left)

    def end(self, trace: int) -> None:
        # A last attempt ends its trace either way, so it tells nothing.
        self._rescued += self.attempts_left.pop(trace, 1) > 1

    def tokens_left(self, tried: int, untried: int) -> float:
        """`tried` traces have ended their first attempt, and `untried` ones have not."""
        if not self._failures:
            return 0
        failed_again = self._failures - self._traces
        fails = (failed_again + 1) / (failed_again + self._rescued + 2)

        def expected(allowed: int) -> float:
            return (1 - fails**allowed) / (1 - fails)

        begun = sum(expected(allowed) - 0.5 for allowed in self.attempts_left.values())
        to_come = untried * self._traces / tried * expected(self._allowed)
        return (begun + to_come) * self._failed_tokens / self._failures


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
        self.retries = Retries()
        self.began = self.pass_began = time.monotonic()
        # Of the passes that read no prompt, which alone tell how fast responses are written.
        self.decode_tokens, self.decode_seconds, self.pass_has_prompts = 0, 0.0, False
        self.recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_PASSES)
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
            self.recent.append((count, now - self.pass_began))
        self.retries.tokens += min(count, len(self.retries.attempts_left))  # they go first, so are in flight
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
            spent_writing = self.tokens * self.decode_seconds / self.decode_tokens
            per_prompt_token = max(0, elapsed - spent_writing) / max(self.prefilled, 1)
            # As the batch empties, fewer tokens share the cost of a pass.
            tokens, seconds = map(sum, zip(*self.recent, strict=True))
            per_token = seconds / max(tokens, 1)
        unfinished = 1 - self.n / max(self.total, 1)
        prompts_left = min(max(0, self.prompt_tokens - self.prefilled), unfinished * self.prompt_tokens)
        return tokens_left * per_token + prompts_left * per_prompt_token

    def _tokens_left(self) -> float | None:
        if self.most_each == inf:
            return (self.total - self.n) * self.tokens / self.n if self.n else None
        retrying = len(self.retries.attempts_left)
        tried, tokens = self.n + retrying, self.tokens - self.retries.tokens  # of first attempts
        untried = self.total - tried
        # The traces in flight hold tokens too, and are about half written.
        in_flight = min(max(self.in_flight - retrying, 0), untried)
        length = tokens / max(tried + in_flight / 2, 1)
        # The first to finish are the shortest, so the limit is the better guide until a few have.
        trust = tried / (tried + _FEW_TRACES)
        length = trust * length + (1 - trust) * max(length, self.most_each / 2)
        of_first = min(untried * self.most_each, max(self.total * length - tokens, untried * length / 4))
        return of_first + self.retries.tokens_left(tried, untried)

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
