"""However little memory the engine has, the traces and their numbers are the same."""

from collections import deque

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sare_utils as sare
from sare_utils.model import generation, hardware, live_meter
from sare_utils.model.engine import decoding, kv_cache, slots
from sare_utils.model.engine.jobs import Decoding, Request
from sare_utils.model.engine.sampling import Sampler
from sare_utils.model.generation import with_prompts, write_traces
from sare_utils.model.meter import Meter
from sare_utils.store.samples import with_samples
from tests.support import tiny

PROBLEMS = pd.DataFrame({"question": [f"How many {'apples ' * 3 * n}are left?" for n in range(5)]})
QUICK = {"max_new_tokens": 90, "retries": 0, "prompt": "Solve it. {question}", "samples": 2, "think": True}


@pytest.fixture(scope="module")
def paragraphs():
    """A model whose text has paragraphs of about twenty tokens."""
    lm = sare.load_model(tiny.model("llama"), tiny.tokenizer())
    lm.decode = lambda ids: "".join("\n\n" if token % 20 == 0 else f"w{token} " for token in ids)
    return lm


def measured_live(lm, mode="paragraphs"):
    """The traces, the steps that were measured while decoding, and the ids left to a second pass."""
    chosen = sare.Settings(**QUICK).suited_to(lm.thinking)
    asked = with_prompts(lm, with_samples(sare.inputs.problems.as_problems(PROBLEMS), chosen), chosen)
    meter, traces = Meter(lm), {}
    live = live_meter.LiveMeter(lm, meter, mode)
    write_traces(
        lm, asked, chosen, lambda row, done: traces.update({row["id"]: row | {"done": done}}), live=live
    )
    return pd.DataFrame([traces[each] for each in asked["id"]]), meter.take()


@pytest.fixture(scope="module")
def expected(paragraphs):
    traces = sare.generate(paragraphs, PROBLEMS, **QUICK)
    return sare.measure(paragraphs, traces, "paragraphs", tokens=True)


def assert_as_expected(expected, traces, rows):
    assert traces["token_ids"].tolist() == expected.traces["token_ids"].tolist()
    assert {row["id"] for row in rows.traces} == set(traces["id"][traces["done"]])
    steps = expected.steps.set_index(["id", "step"])
    assert len(rows.steps) == expected.steps["id"].isin(traces["id"][traces["done"]]).sum()
    for row in rows.steps:
        wanted = steps.loc[row["id"], row["step"]]
        assert row["text"] == wanted["text"]
        for name in ("energy", "energy_unit", "mean_logprob"):
            assert row[name] == pytest.approx(wanted[name], rel=1e-4, nan_ok=True)
        np.testing.assert_allclose(row["spectrum"], wanted["spectrum"], atol=1e-4 * wanted["spectrum"][0])
    for row in rows.traces:
        assert row["coe_r"] == pytest.approx(expected.traces.set_index("id")["coe_r"][row["id"]], rel=1e-3)


@settings(max_examples=8)
@given(
    rows=st.integers(2, 10), cells=st.integers(0, 500), held=st.integers(0, 500), headroom=st.integers(1, 30)
)
def test_any_plan_of_memory_gives_the_same_result(paragraphs, expected, rows, cells, held, headroom):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slots, "HEADROOM", headroom)
        patch.setattr(generation, "THINKING_TOKENS", 4)
        patch.setattr(
            decoding,
            "plan_memory",
            lambda lm, sharing, *_: decoding.MemoryPlan(rows, max(sharing.sizes) + cells, held),
        )
        assert_as_expected(expected, *measured_live(paragraphs))


def test_a_full_cache_makes_traces_wait_and_long_traces_need_no_second_pass(
    paragraphs, expected, monkeypatch
):
    monkeypatch.setattr(slots, "HEADROOM", 8)
    monkeypatch.setattr(generation, "THINKING_TOKENS", 4)
    monkeypatch.setattr(decoding, "plan_memory", lambda *_: decoding.MemoryPlan(rows=6, cells=400, held=260))
    grow, evicted = slots.Slots.grow, []
    monkeypatch.setattr(slots.Slots, "grow", lambda self: evicted.append(grow(self)) or evicted[-1])
    traces, rows = measured_live(paragraphs)
    assert_as_expected(expected, traces, rows)
    assert sum(map(len, evicted)) > 0 and traces["done"].all()


def test_steps_that_turn_out_to_end_elsewhere_are_left_to_a_second_pass(paragraphs, monkeypatch):
    monkeypatch.setattr(decoding, "plan_memory", lambda *_: decoding.MemoryPlan(rows=2, cells=400, held=120))
    split = live_meter.split_response
    monkeypatch.setattr(live_meter, "split_response", lambda lm, ids, _, prompt: split(lm, ids, "headers"))
    traces, rows = measured_live(paragraphs)
    assert not traces["done"].all() and {row["id"] for row in rows.traces} == set(
        traces["id"][traces["done"]]
    )


def test_samples_compute_their_prompt_once_and_the_first_is_the_usual_trace(lm, monkeypatch):
    alone = sare.generate(lm, PROBLEMS, **QUICK | {"samples": 1, "max_new_tokens": 3})
    monkeypatch.setattr(hardware, "batch_limits", lambda _: hardware._CPU._replace(idle_rows=0))
    forward, fed = kv_cache.KVCache.forward, []
    monkeypatch.setattr(kv_cache.KVCache, "forward", lambda c, x: fed.append(len(x.ids)) or forward(c, x))
    traces = sare.generate(lm, PROBLEMS, **QUICK | {"samples": 4, "max_new_tokens": 3})
    first = traces[traces["sample"] == 0].reset_index(drop=True)
    assert first[["id", "response"]].equals(alone[["id", "response"]]) and traces["response"].nunique() > 10
    assert sum(fed) <= sum(len(lm.encode_prompt(prompt)) for prompt in alone["prompt"]) + 4 * len(traces)


@pytest.mark.parametrize("limit", [512, 8000])
def test_the_plan_stays_in_budget_and_its_rows_do_not_depend_on_the_limit(lm, limit):
    def plan(n, budget):
        requests = deque(Request(row, [1, *[row] * 60], limit, 0) for row in range(n))
        job = Decoding(requests, Sampler(0, 1), frozenset(), print, keep_activations=True)
        return decoding.plan_memory(lm, kv_cache.Sharing(requests, None), job, budget)

    assert plan(100, 10**12) == plan(2000, 10**12)
    tight = plan(100, budget := 40_000 * lm.cache_bytes)
    assert tight.rows == 96 and tight.cells * lm.cache_bytes + tight.held * lm.state_bytes <= budget
