"""A progress bar with tokens a second and the time left. It is plain text, so Jupyter shows it too."""

import sys
import time

from tqdm import tqdm


class Progress(tqdm):
    """Counts traces. `tokens` is how many tokens they hold in all, if that is known."""

    monitor_interval = 0

    def __init__(self, label: str, traces: int, tokens: int | None = None, most_each: int = 512) -> None:
        self.known_tokens, self.most_each = tokens, most_each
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
        if self.known_tokens is None:
            # Many traces run at once, so the finished ones alone would promise too much.
            each = min(self.tokens / max(self.n, 1), self.most_each / 2)
            left = (self.total - self.n) * each
        else:
            left = self.known_tokens - self.tokens
        wait = self.format_interval(left / max(rate, 1e-6)) if self.n or self.tokens > 8 * self.total else "?"
        return {**super().format_dict, "postfix": f"{rate:,.0f} tokens/s, {wait} left"}
