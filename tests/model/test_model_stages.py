"""`load_model`, `generate` and `measure`, as a user calls them."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import sare_utils as sare
from sare_utils.model import engine, generation, hardware
from sare_utils.model.engine.jobs import Transcript
from tests.support import tiny

QUESTION = pd.DataFrame({"question": ["How many apples?"]})
RESPONSE = "Step 1: Identify the number.\nStep 2: It is 5."
DATED = "{%- if strftime_now is defined %}{%- set day = strftime_now('%d %b %Y') %}{%- endif %}{{ '' + day }}"


def scripted(monkeypatch, lm, responses):
    """Have the engine write `responses[attempt - 1]`, or the last of them."""

    def decode(_, job):
        while job.queue:
            request = job.queue.popleft()
            text = responses[min(request.attempt, len(responses)) - 1]
            job.on_finish(request, lm.encode(text)[: request.limit], None)

    monkeypatch.setattr(engine, "decode", decode)


def test_retries_end_at_the_first_final_answer(lm, monkeypatch):
    problem = QUESTION.assign(gold="4")
    scripted(monkeypatch, lm, [r"\boxed{4}", "The final answer is:", "The final answer is: 4"])
    outcome = ["attempts", "parsed", "correct", "finish_reason"]
    assert sare.generate(lm, problem).loc[0, outcome].tolist() == [3, True, True, "stop"]
    assert sare.generate(lm, problem, temperature=0).loc[0, outcome].tolist() == [1, False, False, "stop"]
    scripted(monkeypatch, lm, ["so 4 " * 20])
    assert sare.generate(lm, problem, max_new_tokens=9).loc[0, outcome].tolist() == [
        6,
        False,
        False,
        "length",
    ]


def test_mostly_truncated_traces_stop_the_run_unless_allowed(lm, monkeypatch):
    problems = sare.load_problems("builtin", 20)
    scripted(monkeypatch, lm, ["on and " * 20])
    with pytest.raises(sare.SareError, match=r"9 of the first 16.*--max-new-tokens.*--allow-truncation"):
        sare.generate(lm, problems, max_new_tokens=9)
    assert (sare.generate(lm, problems, max_new_tokens=9, allow_truncation=True)["attempts"] == 6).all()


def test_the_bar_shows_speed_and_time_left(lm, capsys):
    sare.generate(lm, QUESTION, max_new_tokens=5, retries=0)
    assert "1/1 traces" in (shown := capsys.readouterr().err) and "tokens/s, 00:00 left" in shown


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_every_stop_token_stops_and_the_checkpoints_decoding_does_not_apply(name):
    model, settings = tiny.model(name), {"max_new_tokens": 30, "retries": 0}
    (plain,) = sare.generate(sare.load_model(model, tiny.tokenizer()), QUESTION, **settings)["token_ids"]
    model.generation_config.update(
        eos_token_id=[2, plain[20]], do_sample=True, top_k=2, repetition_penalty=5.0
    )
    (stopped,) = sare.generate(sare.load_model(model, tiny.tokenizer()), QUESTION, **settings)["token_ids"]
    assert stopped == plain[: plain.index(plain[20])]


def test_a_users_model_is_left_as_it_was():
    model, ids = tiny.model("llama"), torch.tensor([[1, 50, 60]])
    before, settings = model(ids).logits, copy.deepcopy((model.config, model.generation_config))
    lm = sare.load_model(model.train(), tiny.tokenizer())
    sare.measure(lm, sare.generate(lm, QUESTION, max_new_tokens=8, retries=0))
    assert model.training and (model.config, model.generation_config) == settings
    assert torch.equal(model(ids).logits, before) and model.config._attn_implementation == "sdpa"
    with pytest.raises(sare.SareError, match="never cast"):
        sare.load_model(model, tiny.tokenizer(), dtype="bfloat16")


def test_one_bos_and_no_date_in_a_prompt(lm):
    assert lm.encode_prompt(lm.chat_prompt([{"role": "user", "content": "a"}])).count(1) == 1
    assert lm.encode_prompt("plain").count(1) == 1
    dated = sare.load_model(tiny.model("llama"), tiny.tokenizer(DATED))
    assert dated.chat_prompt([{"role": "user", "content": "a"}]) == "26 Jul 2024"


def test_template_arguments_and_the_prompts_form(lm, monkeypatch):
    scripted(monkeypatch, lm, ["a"])
    (prompt,) = sare.generate(lm, QUESTION, chat_template_args={"opening": "<think>"})["prompt"]
    assert prompt.endswith("assistant:<think>\n") and "--- Example ---" in prompt
    monkeypatch.setattr(lm, "n_parameters", 3_200_000_000)
    assert generation.prompt_form(lm, "auto") == "zero-shot"


def test_sampled_ids_are_measured_only_if_they_spell_the_response(lm):
    letters = [token for letter in RESPONSE for token in lm.encode(letter)]
    traces = pd.DataFrame(
        {"prompt": "a", "response": RESPONSE, "token_ids": [letters, letters[1:], None, [10**9]]}
    )
    assert sare.measure(lm, traces).traces["n_tokens"].tolist() == [
        len(RESPONSE),
        *[len(lm.encode(RESPONSE))] * 3,
    ]


def test_prompt_outranks_messages_which_outrank_the_question(lm):
    turn = [{"role": "user", "content": "a"}]
    rows = [
        {"question": "a"},
        {"messages": turn, "question": "b"},
        {"prompt": lm.chat_prompt(turn), "question": "b"},
    ]
    scores = sare.measure(lm, pd.DataFrame([*rows, {"question": "b"}]).assign(response=RESPONSE)).traces[
        "mean_logprob"
    ]
    assert (
        scores[1:3].tolist() == pytest.approx([scores[0]] * 2, rel=1e-5) and abs(scores[3] - scores[0]) > 1e-3
    )


def test_what_cannot_be_measured_is_reported(lm, caplog):
    traces = pd.DataFrame(
        {"response": ["", "a", "x " * 5000, "\n \n", RESPONSE], "prompt": "a"}, index=[9, 9, 7, 6, 5]
    )
    result = sare.measure(lm, traces)
    reasons = ["empty response", "undefined energy", "longer than the context of 4096 tokens", "no steps", ""]
    assert result.traces["unmeasured"].tolist() == reasons and "1 steps have no energy" in caplog.text
    assert result.steps["energy"].isna().tolist() == [True, False, False]


def test_supplied_steps_win(lm):
    result = sare.measure(
        lm, pd.DataFrame([{"prompt": "a", "response": RESPONSE, "steps": [RESPONSE[:6], RESPONSE[6:]]}])
    )
    assert (
        result.steps["text"].tolist() == ["Step 1", RESPONSE[6:]]
        and result.traces["step_mode"][0] == "supplied"
    )


def test_a_prompt_that_fills_the_context_is_flagged():
    short = sare.load_model(tiny.model("gpt2", n_positions=40), tiny.tokenizer())
    traces = sare.generate(
        short, pd.DataFrame({"question": ["a", "x " * 50]}), prompt="{question}", temperature=0
    )
    assert traces["finish_reason"].tolist() == ["context"] * 2 and traces["response"][1] == ""


@pytest.mark.parametrize(
    ("traces", "cause"),
    [
        ({"prompt": ["a"]}, "response"),
        ({"response": ["a"]}, "Trace 0: it needs a prompt"),
        ({"response": [None], "prompt": "a"}, "must be text"),
        ({"response": ["a", "b"], "prompt": "a", "id": 1}, "id of its own"),
        ({"response": ["a"], "prompt": "a", "steps": [["b"]]}, "Step 1 is not in the response"),
    ],
)
def test_bad_traces_name_their_fault(lm, traces, cause):
    with pytest.raises(sare.SareError, match=cause):
        sare.measure(lm, pd.DataFrame(traces))


def test_gemmas_huge_states_give_finite_energy_and_never_float16():
    model = tiny.model("gemma3", torch.bfloat16)
    model.get_decoder().layers[1].post_feedforward_layernorm.weight.data[0] = 8e5
    result = sare.measure(sare.load_model(model, tiny.tokenizer()), QUESTION.assign(response=RESPONSE))
    assert np.isfinite(result.steps["energy"]).all() and (result.steps["energy"] > 0).all()
    with pytest.raises(sare.SareError, match="overflows float16"):
        sare.load_model(tiny.model("gemma3", torch.float16), tiny.tokenizer())


@pytest.mark.parametrize(("fast", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_default_dtype_follows_the_hardware(tiny_folder, monkeypatch, fast, dtype):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda _: fast)
    assert sare.load_model(tiny_folder, device="cpu").dtype == dtype


def test_pickled_weights_and_remote_code_are_refused(tmp_path):
    model = tiny.model("llama")
    model.config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(sare.SareError, match="safetensors"):
        sare.load_model(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(sare.SareError, match="remote code"):
        sare.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_thinking_trace_of_8000_tokens_is_generated_and_measured():
    model = tiny.model("qwen3", max_position_embeddings=16384, num_hidden_layers=2)
    lm = sare.load_model(model, tiny.tokenizer())
    lm.stop_ids = frozenset()
    traces = sare.generate(lm, QUESTION, max_new_tokens=8000, retries=0, prompt="{question} <think>")
    result = sare.measure(lm, traces, steps="lines")
    assert result.traces["n_tokens"][0] == 8000 and np.isfinite(result.steps["energy"]).all()
    ids = torch.tensor([lm.encode_prompt(traces["prompt"][0]) + traces["token_ids"][0]])
    with torch.inference_mode():
        loss = torch.nn.functional.cross_entropy(model(ids).logits[0, -8001:-1], ids[0, -8000:])
    assert result.traces["mean_logprob"][0] == pytest.approx(-loss.item(), rel=1e-4)


def test_states_sit_at_the_responses_tokens_and_logits_one_before(lm):
    ids, found = list(range(10, 20)), []
    engine.read(lm, [Transcript(0, ids[:7], ids[7:])], lambda _, read: found.append(copy.deepcopy(read)))
    stock = tiny.model("llama")(torch.tensor([ids]), output_hidden_states=True)
    chosen = stock.logits[0].log_softmax(-1)[[6, 7, 8], ids[7:]]
    torch.testing.assert_close(found[0].states[:, -1], stock.hidden_states[-1][0, 7:10], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found[0].confidence[:, 0], chosen, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_huge_vocabularys_logits_are_never_held_for_a_whole_trace(name):
    model, rows = tiny.model(name, vocab_size=262_144, tie_word_embeddings=False), []
    model.lm_head.weight.data.zero_()
    lm = sare.load_model(model, tiny.tokenizer())
    lm.head.register_forward_hook(lambda module, inputs, logits: rows.append(logits.numel() // 262_144))
    (trace,) = sare.measure(lm, pd.DataFrame([{"prompt": "q", "response": "7" * 512}])).traces.itertuples()
    assert trace.n_tokens == 512 and trace.neg_entropy == pytest.approx(-12.4766, abs=1e-3)
    assert max(rows) <= 128
