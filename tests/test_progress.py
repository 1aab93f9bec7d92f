"""The time left, against a simulated engine whose true time left is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from sare_utils import progress

ROWS, PASS_TOKENS, LIMIT = 96, 768, 512


def simulate(monkeypatch, traces, prompt, length, seed=0):
    """Continuous batching on a slow CPU. Gives, for each pass, the clock, the estimate and the bar's text."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    lengths = np.random.default_rng(seed).gamma(6, length / 6, traces).clip(8, LIMIT).astype(int).tolist()
    live, seen = [], []
    with progress.Progress("Generating", traces, LIMIT, prompt_tokens=traces * prompt) as bar:
        while lengths or live:
            while lengths and len(live) < ROWS:
                live.append(SimpleNamespace(unread=prompt, unwritten=lengths.pop()))
            read = 0
            for row in live:
                count = min(row.unread, PASS_TOKENS - read)
                row.unread, read = row.unread - count, read + count
            writing = [row for row in live if not row.unread]
            clock.now += 0.2 + 0.015 * read + 0.025 * len(writing)
            bar.add_prompt_tokens(read)
            if writing:
                bar.add_tokens(len(writing))
            for row in writing:
                row.unwritten -= 1
            bar.update(sum(not row.unwritten for row in live))
            live = [row for row in live if row.unwritten]
            seen.append((clock.now, bar.seconds_left(), bar.format_dict["postfix"]))
    return seen


def test_a_long_first_prefill_shows_its_pace_and_a_time(monkeypatch):
    _, left, text = simulate(monkeypatch, traces=96, prompt=2000, length=170)[0]
    assert text.startswith("reading prompts at 66 tokens/s") and left and "?" not in text


@pytest.mark.parametrize("traces", [16, 96, 800])
@pytest.mark.parametrize(("prompt", "length"), [(80, 170), (400, 170), (2000, 120), (80, 330)])
def test_the_estimate_stays_near_the_true_time_left(monkeypatch, traces, prompt, length):
    seen = simulate(monkeypatch, traces, prompt, length)
    end = seen[-1][0]
    ratios = [left / (end - now) for now, left, _ in seen if 0.15 * end < now < 0.75 * end]
    assert min(ratios) > 0.4 and max(ratios) < 2.2, (min(ratios), max(ratios))
    assert 0.6 < np.median(ratios) < 1.5
    assert seen[-1][1] == 0
