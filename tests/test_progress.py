"""The time left, against a simulated engine whose true time left is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from sare_utils import progress

ROWS, PASS_TOKENS, LIMIT, RETRIES = 96, 768, 512, 5


def simulate(monkeypatch, traces, prompt, length, hard=0, seed=0):
    """Continuous batching on a slow CPU. Gives, for each pass, the clock, the estimate and the bar's text.

    A share of the problems is `hard`: four attempts in five at those hit the limit, and are tried again.
    """
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    rng = np.random.default_rng(seed)
    lengths = rng.gamma(6, length / 6, traces).clip(8, LIMIT).astype(int).tolist()
    is_hard = rng.random(traces) < hard

    def attempt(trace, left):
        fails = is_hard[trace] and rng.random() < 0.8
        unwritten = LIMIT if fails else lengths[trace]
        return SimpleNamespace(trace=trace, left=left, fails=fails, unread=prompt, unwritten=unwritten)

    queue, live, seen = [attempt(trace, RETRIES) for trace in range(traces)], [], []
    with progress.Progress("Generating", traces, LIMIT, prompt_tokens=traces * prompt) as bar:
        while queue or live:
            while queue and len(live) < ROWS:
                live.append(queue.pop())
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
                if not row.unwritten and row.fails and row.left:
                    bar.retries.add_failure(row.trace, LIMIT, row.left)
                    queue.append(attempt(row.trace, row.left - 1))
                elif not row.unwritten:
                    bar.retries.end(row.trace)
                    bar.update()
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


@pytest.mark.parametrize("traces", [96, 400])
@pytest.mark.parametrize("hard", [0.1, 0.3])
def test_the_estimate_counts_the_retries_to_come(monkeypatch, traces, hard):
    seen = simulate(monkeypatch, traces, 80, 250, hard)
    end = seen[-1][0]
    ratios = [left / (end - now) for now, left, _ in seen if 0.6 * end < now < 0.95 * end]
    assert 0.5 < np.median(ratios) < 1.5
    assert seen[-1][1] == 0
