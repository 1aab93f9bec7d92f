"""What only a GPU can show. `python -m benchmarks.gpu_check` runs these."""

import numpy as np
import pandas as pd
import pytest
import torch

import sare_utils as sare
from sare_utils.model import engine, generation, geometry, hardware
from sare_utils.model.engine import decoding, flash_attention, slots
from sare_utils.model.engine.self_check import ROUNDING, AttentionCase, attention_error
from tests.support import efficient_attention, oracle, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROBLEMS = pd.DataFrame({"question": [f"How many {'apples ' * n}are left?" for n in range(7)]})
ON_TRIAL = pytest.mark.xfail(reason="the engine does not use this kernel yet", strict=False)
KERNELS = [
    ("flash", torch.bfloat16),
    ("flash", torch.float16),
    pytest.param(("memory-efficient", torch.float16), marks=ON_TRIAL),
]


@pytest.fixture(params=KERNELS, ids=lambda pair: f"{pair[0]}-{pair[1]}")
def dtype(request, monkeypatch):
    kernel, dtype = request.param
    if kernel == "memory-efficient":
        monkeypatch.setattr(flash_attention, "attend", efficient_attention.attend)
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no flash attention")
    return dtype


@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("queries", [1, 5, 150])
@pytest.mark.parametrize(
    ("prefix", "cached", "window"), [(0, 90, None), (170, 90, None), (170, 6000, None), (0, 3000, 1024)]
)
@pytest.mark.parametrize("shape", [(24, 8, 128), (8, 4, 256), (12, 12, 64)], ids=str)
def test_attention_equals_float32_maths(dtype, shape, prefix, cached, window, queries, graphed):
    case = AttentionCase(*shape, prefix, cached, queries, window, graphed)
    assert attention_error(case, torch.device("cuda"), dtype) < ROUNDING[dtype]


@pytest.mark.parametrize("name", ["llama", "phi3", "gemma3", "gpt2", "mistral", "qwen3", "smollm3"])
def test_the_fast_path_equals_the_oracle(dtype, name, tmp_path):
    if name == "gemma3" and dtype == torch.float16:
        pytest.skip("Gemma is refused in float16")
    model = tiny.model(name, dtype, initializer_range=0.05).cuda()
    lm = sare.load_model(model, tiny.tokenizer())
    assert engine.engine_name(lm) == "fast"
    PROBLEMS.assign(answer=1).to_csv(tmp_path / "q.csv")
    settings = {"max_new_tokens": 30, "retries": 1, "prompt": "Solve: {question}", "steps": "paragraphs"}
    run = sare.ensure_run(lm, str(tmp_path / "q.csv"), tmp_path, samples=2, **settings)
    whole = run.traces.query("n_steps == 1 and unassigned_tokens == 0 and n_tokens > 8")
    assert len(whole) >= 3
    read = sare.measure(lm, whole[["id", "prompt", "response", "token_ids"]], "paragraphs")
    for trace in whole.itertuples():
        ids, prompt = trace.token_ids.tolist(), lm.encode_prompt(trace.prompt)
        expected = oracle.measure(model, prompt, ids, [list(range(len(ids)))], geometry.projection(lm.width))
        for result in (run, read):
            step = result.steps.set_index("id").loc[trace.id]
            assert step["energy"] == pytest.approx(expected["profiles"].sum(), rel=ROUNDING[dtype])
            assert step["mean_logprob"] == pytest.approx(expected["logprobs"].mean(), rel=ROUNDING[dtype])


def test_a_full_cache_changes_no_more_than_rounding_does(dtype, monkeypatch):
    lm = sare.load_model(tiny.model("llama", dtype).cuda(), tiny.tokenizer())
    monkeypatch.setattr(slots, "HEADROOM", 8)
    monkeypatch.setattr(generation, "THINKING_TOKENS", 4)
    monkeypatch.setattr(decoding, "plan_memory", lambda *_: decoding.MemoryPlan(rows=6, cells=220, held=0))
    traces = sare.generate(lm, PROBLEMS, temperature=0, max_new_tokens=60, samples=2, think=True)
    assert engine.engine_name(lm) == "fast"
    for trace in traces.itertuples():
        ids = torch.tensor([lm.encode_prompt(trace.prompt) + trace.token_ids], device="cuda")
        with torch.inference_mode():
            logits = lm.model(ids).logits[0, -len(trace.token_ids) - 1 : -1].float()
        written = logits.gather(1, ids[0, -len(trace.token_ids) :, None])[:, 0]
        assert (logits.amax(1) - written).max() < 0.5  # greedy, but for near ties


def test_a_model_too_large_for_the_gpu_is_spread_and_gives_the_same_numbers(tiny_folder, monkeypatch):
    def measured():
        model = sare.load_model(tiny_folder, dtype="float32")
        traces = sare.generate(model, PROBLEMS, max_new_tokens=24, retries=0)
        return model, sare.measure(model, traces).steps

    _, expected = measured()
    free = hardware.free_memory
    with monkeypatch.context() as small_card:
        small_card.setattr(hardware, "cache_budget", lambda *_: hardware.GB)
        small_card.setattr(hardware, "free_memory", lambda on: 600_000 if on.type == "cuda" else free(on))
        spread, steps = measured()
    assert set(spread.model.hf_device_map.values()) == {0, "cpu"}
    assert steps["text"].equals(expected["text"])
    np.testing.assert_allclose(steps["energy"], expected["energy"], rtol=1e-3)
