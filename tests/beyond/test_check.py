"""A detector as its users call it, on a tiny model's readings of traces with a planted sign."""

import json
import os
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import sare_utils as sare
from sare_utils.beyond import detector_file, novelty
from sare_utils.beyond.stacking import DESIGN, fit_runs
from sare_utils.beyond.training_prompts import Prompt, training_prompts
from sare_utils.cli import arguments
from sare_utils.locations import RECORDED, SOURCES
from sare_utils.model.weights import weights_checksum
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import plain_name
from tests.beyond.test_detector import WORDS
from tests.beyond.test_first_error import labelled_rows
from tests.inputs.test_traces import lines
from tests.support import tiny

INSTRUCTIONS = "Solve the problem step-by-step.\nProblem: {}\nSolution:"


def response(rng, right, answer=7):
    words, sign = " ".join(rng.choice(WORDS, 6)), "final answer" if right else "oven oven"
    return f"Step 1: Take {words}.\nStep 2: So it is {sign}.\nThe final answer is: {answer}"


def traces(n, seed):
    rng = np.random.default_rng(seed)
    verdicts = rng.random(n) < 0.5
    return pd.DataFrame(
        {
            "question": [f"Secret {number}?" for number in rng.integers(10**5, 10**6, n)],
            "response": [response(rng, right) for right in verdicts],
            "is_correct": verdicts,
        }
    )


def instructed(table):
    return table.assign(
        messages=[[{"role": "user", "content": INSTRUCTIONS.format(each)}] for each in table["question"]]
    )


def command(*words):
    return arguments.main([str(word) for word in words])


@pytest.fixture(scope="module")
def reader(tiny_folder):
    return sare.load_model(tiny_folder, dtype="float32")


@pytest.fixture(scope="module")
def score(reader, tmp_path_factory):
    out = tmp_path_factory.mktemp("checked")
    return lambda table, **options: sare.score(table, reader, out, **options)


@pytest.fixture(scope="module")
def training(score):
    return score(instructed(traces(200, 0)))


@pytest.fixture(scope="module")
def saved(training, score, tmp_path_factory):
    file, labelled = tmp_path_factory.mktemp("saved") / "d.json", score(pd.DataFrame(labelled_rows(60, 0)))
    assert command("fit", training.path.parent, "--labelled", labelled.path, "--out", file) == 0
    return file


@pytest.fixture(scope="module")
def detector(saved):
    return sare.load_detector(saved)


def test_labelled_runs_teach_steps_alone_and_the_file_holds_no_question(detector, training, saved):
    assert detector.trained_on == {training.path.name: 200} and detector.step_stack
    assert "secret" not in saved.read_text().lower()


def test_check_equals_the_command_and_writes_nothing(
    detector, saved, reader, tiny_folder, tmp_path, monkeypatch, capsys
):
    new = traces(12, 1)[["question", "response"]]
    new.loc[1, "question"] = f"  {new['question'][0]}\n"  # two traces of one question
    new.loc[2:3, "response"] = ["", "asdf qwer zxcv"]
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    checked = detector.check(reader, new["question"], new["response"])
    alone = detector.check(reader, new["question"][5], new["response"][5])
    assert not list(tmp_path.iterdir()) and "Measuring" not in capsys.readouterr().err
    assert alone.p_wrong == pytest.approx(checked[5].p_wrong, abs=1e-4) and len(alone.step_risks) == 2

    (tmp_path / "new.jsonl").write_text(lines(new.to_dict("records")))
    flags = ["--model", tiny_folder, "--dtype", "fp32", "--detector", saved, "--no-book"]
    assert command("score", "new.jsonl", *flags) == 0
    stored, table = sare.load_run(next(tmp_path.glob("output/runs/*/*"))).traces, checked.table
    assert stored["prompt"][5] == reader.chat_prompt(instructed(new)["messages"][5])
    assert table["p_wrong"].count() >= 9 and table["why_unscored"][2] == "empty response"
    for written in (stored, pd.read_csv(next(tmp_path.glob("output/tables/scores/*.csv")))):
        np.testing.assert_allclose(written["p_wrong"], table["p_wrong"], atol=1e-4)
        assert written["why_unscored"].fillna("").tolist() == table["why_unscored"].fillna("").tolist()
        assert written["suspect_step"].fillna(0).tolist() == table["suspect_step"].fillna(0).tolist()
    np.testing.assert_allclose(stored["step_risks"][5], alone.step_risks, atol=1e-4)
    risks = detector.step_risks(sare.load_run(next(tmp_path.glob("output/runs/*/*"))))
    assert risks[risks["id"] == "5"][["step", "risk"]].to_numpy().tolist() == [
        [step, risk] for step, risk in enumerate(stored["step_risks"][5], 1)
    ]


def test_a_log_that_holds_only_the_whole_prompt_is_judged_as_its_bare_question(detector, score, reader):
    bare = pd.concat([traces(200, 0)[:4], traces(4, 2)], ignore_index=True)  # half are training questions
    turns = instructed(bare).drop(columns="question")
    exact = turns.assign(prompt=turns["messages"].map(reader.chat_prompt)).drop(columns="messages")
    expected = score(bare, detector=detector).traces["p_wrong"]
    assert expected.count() >= 7
    for table in (turns, exact):
        np.testing.assert_allclose(score(table, detector=detector).traces["p_wrong"], expected, atol=1e-4)


def test_a_prompt_is_remembered_only_if_the_questions_share_it():
    table = pd.DataFrame({"problem_id": range(4), "question": list("wxyz"), "kind": ["choice", "text"] * 2})
    table["choices"] = [["a", "b"], [], ["c", "d"], []]
    table["prompt"] = ["<w\nOptions:\nA. a\nB. b>", "A passage. x", "<y\nOptions:\nA. c\nB. d>", "Another. z"]
    assert training_prompts(table) == {"choice": Prompt("<", ">", shows_options=True), "text": None}


def test_a_detector_of_bare_questions_reuses_their_run(score):
    run = score(traces(60, 3))
    assert score(traces(60, 3), detector=sare.fit_detector(run)).path == run.path


def test_it_declines_few_new_traces_and_says_why_it_declines_others(detector, reader):
    new = traces(200, 4)
    table = detector.check(reader, new["question"], new["response"]).table
    scored = table["p_wrong"].notna()
    assert scored.mean() >= 0.95 and roc_auc_score(~new["is_correct"][scored], table["p_wrong"][scored]) > 0.9

    cut_short = new["response"][0].rpartition("\n")[0]
    gibberish = "Step 1: asdf qwer zxcv.\nStep 2: uiop hjkl.\nThe final answer is: 7"
    first, second = detector.check(reader, "Secret?", [cut_short, gibberish])
    assert novelty.NO_ANSWER in first.why_unscored and novelty.FAR in second.why_unscored
    assert (second.p_wrong, second.suspect_step, second.step_risks) == (None, None, [])


def test_it_declines_another_prompt_but_not_one_that_differs_a_little(detector, reader):
    bare = traces(200, 0)[:2]
    dated = instructed(bare).assign(prompt=lambda t: t["messages"].map(reader.chat_prompt) + " 1 May")
    for table, is_other in ((bare, True), (detector.with_prompts(bare), False), (dated, False)):
        why = detector.assess(sare.measure(reader, table, tokens=True))["why_unscored"]
        assert why.str.contains(novelty.OTHER_PROMPT).tolist() == [is_other] * 2


def test_it_declines_a_familiar_response_to_a_question_of_another_kind(detector, reader):
    familiar = traces(200, 0)["response"][0]
    same, other = detector.check(reader, ["Secret  12?", r"Find $\sqrt{x}$."], [familiar] * 2)
    assert novelty.OTHER_WORDING not in (same.why_unscored or "")
    assert novelty.OTHER_WORDING in other.why_unscored and other.p_wrong is None


@settings(max_examples=5)
@given(st.integers(0, 2**32))
def test_the_limits_decline_about_their_share_though_states_outnumber_traces(seed):
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(5, 300))
    states = rng.normal(size=(1200, 5)) @ mixing + rng.normal(size=(1200, 300))
    table = pd.DataFrame({"mean_logprob": rng.normal(size=1200), "has_final_answer": True})
    limits = novelty.fit_limits(table[:200].assign(fold=np.arange(200) % 5), states[:200], {})
    assert np.mean([bool(why) for why in limits.reasons(table[200:], states[200:], {})]) < 0.06
    assert all(
        novelty.FAR in why for why in limits.reasons(table[200:], states[200:] + 2 * rng.normal(size=300), {})
    )


def test_a_training_question_is_scored_by_regressions_that_never_saw_it(training, score):
    mislabelled = training.traces.index % 8 == 0
    run = replace(training, traces=training.traces.assign(correct=training.traces["correct"] != mislabelled))
    detector = replace(sare.fit_detector(run), limits=None)
    own, seen = detector.p_wrong(run), replace(detector, folds={}).p_wrong(run)
    np.testing.assert_allclose(own, fit_runs([run]).traces["p_wrong"], atol=1e-3)
    wrong = ~run.traces["correct"].to_numpy(bool)
    assert abs(seen - wrong)[mislabelled].mean() < abs(own - wrong)[mislabelled].mean() - 0.01

    # Other traces of those questions, and then of new ones.
    others = traces(8, 8)
    others.loc[:3, "question"] = run.traces["question"][:4].str.replace("?", " ?")
    measured = score(detector.with_prompts(others))
    moved = detector.p_wrong(measured) != replace(detector, folds={}).p_wrong(measured)
    assert moved.tolist() == detector.assess(measured)["in_training"].tolist() == [True] * 4 + [False] * 4


def test_agreement_counts_and_the_best_answer_can_beat_the_majority(detector, reader):
    rng = np.random.default_rng(5)
    responses = [response(rng, False, 5), response(rng, False, "$5.00"), response(rng, True, 7)]
    unfussy = replace(detector, limits=None)
    together = unfussy.check(reader, "Secret 9?", responses)
    odds = np.array([1 / unfussy.check(reader, "Secret 9?", each).p_wrong - 1 for each in responses])
    expected = 1 - np.array([odds[:2].sum(), odds[:2].sum(), odds[2]]) / (1 + odds.sum())
    np.testing.assert_allclose(together.table["p_wrong"], expected, atol=1e-3)
    (best,) = together.best_answers.to_dict("records")
    assert (best["answer"], best["id"], best["votes"], best["traces"]) == ("7", 2, 1, 3)
    assert best["majority_answer"] == "5"


def test_the_command_compares_the_best_answers_with_the_majority(saved, tiny_folder, tmp_path, capsys):
    rng = np.random.default_rng(6)
    rows = [
        {
            "question": f"Secret 6 and {number}?",
            "gold": 7,
            "response": response(rng, right, 7 if right else 5),
        }
        for number, verdicts in enumerate([(0, 0, 1), (1, 1, 0), (0, 0, 0), (0, 1, 0)])
        for right in verdicts
    ]
    (tmp_path / "s.jsonl").write_text(lines(rows))
    replace(sare.load_detector(saved), limits=None).save(tmp_path / "d.json")
    flags = ["--model", tiny_folder, "--dtype", "fp32", "--detector", tmp_path / "d.json", "--no-book"]
    assert command("score", tmp_path / "s.jsonl", *flags, "--out", tmp_path) == 0
    said = capsys.readouterr().out
    assert "right in 75.0%, the majority's in 25.0%, and one trace in 33.3%" in said
    assert "wins 2 and loses 0" in said
    best = pd.read_csv(next(tmp_path.glob("tables/answers/*.csv")))
    assert best["answer"].tolist() == [7, 7, 5, 7] and best["majority_answer"].tolist() == [5, 7, 5, 5]


def test_run_asks_in_the_training_prompt_and_chooses_among_the_samples_asked_for(reader, tmp_path, capsys):
    quick = {"n": 16, "samples": 3, "max_new_tokens": 24, "retries": 0, "allow_truncation": True}
    run = sare.ensure_run(reader, out=tmp_path, prompt="Q: {question}", **quick)
    # Random weights are never right, so some are called so.
    table = pd.read_parquet(run.path / "traces.parquet")
    RunFolder(run.path).put("traces", table.assign(parsed=True, correct=table.index % 2 == 0))
    assert command("fit", run.path, "--out", tmp_path / "d.json") == 0
    flags = ["--n", 5, "--samples", 2, "--max-new-tokens", 24, "--retries", 0, "--out", tmp_path, "--no-book"]
    assert command("run", "--model", reader.name, "--detector", tmp_path / "d.json", *flags) == 0
    assert list(run.path.parent.iterdir()) == [run.path] and "Of 5 graded" in capsys.readouterr().out
    best = pd.read_csv(tmp_path / "tables/answers" / f"{run.path.name}.csv")
    expected = sare.load_detector(tmp_path / "d.json").best_answers(sare.load_run(run.path, 5, 2))
    assert best["id"].tolist() == expected["id"].tolist() and best["traces"].tolist() == [2] * 5
    assert command("run", "--model", reader.name, "--detector", tmp_path / "d.json", "--think", *flags) == 1
    assert "step mode auto, not paragraphs" in capsys.readouterr().err


def test_a_models_text_stays_text_in_jupyter(detector, reader):
    hostile = "<script>alert(1)</script><img src=x onerror=alert(2)>"
    text = f"Step 1: {hostile}\nStep 2: $x$.\nThe final answer is: 7"
    for each in (detector, replace(detector, limits=None)):
        checked, parser, tags, shown = each.check(reader, hostile, [text]), HTMLParser(), set(), []
        parser.handle_starttag = lambda tag, _, tags=tags: tags.add(tag)
        parser.handle_data = shown.append
        parser.feed(checked._repr_html_())
        assert tags <= {"div", "b", "br"} and "".join(shown).count(hostile) == 2
        assert ("Not scored" in shown[-1]) == (each is detector)


@pytest.mark.parametrize(
    ("question", "responses", "cause"),
    [
        (["a", "b"], ["x"], "2 questions and 1 responses"),
        ("a", [], "one response or more"),
        (" ", "x", "question at index 0 is empty"),
        ("a", ["x", None], "response at index 1 must be text"),
        ("a", "\ud83d", "half of a character"),
        ({"role": "user"}, "x", "question must be text, not a dict"),
    ],
)
def test_check_names_the_cause_of_bad_input(detector, reader, question, responses, cause):
    with pytest.raises(sare.SareError, match=cause):
        detector.check(reader, question, responses)
    with pytest.raises(sare.SareError, match="load_model"):
        detector.check(reader.name, "a", "x")


def test_a_model_is_known_by_its_weights(detector, reader, tiny_folder, tmp_path):
    question, text, _ = traces(1, 7).iloc[0]
    expected = detector.check(reader, question, text).p_wrong
    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    os.utime(moved / "model.safetensors", (0, 0))
    in_memory = sare.load_model(tiny.model("llama"), tiny.tokenizer())
    assert detector.check(in_memory, question, text).p_wrong == pytest.approx(expected, abs=1e-4)
    run = sare.score(traces(1, 7), moved, tmp_path, detector=detector, dtype="float32")
    assert run.traces["p_wrong"].item() == pytest.approx(expected, abs=1e-4)
    for dtype in (torch.bfloat16, torch.float16):
        halved = sare.load_model(tiny.model("llama").bfloat16().to(dtype), tiny.tokenizer())
        assert weights_checksum(halved.name, halved.revision) == detector.weights

    edited, reordered = tiny.model("llama"), tiny.model("llama")
    edited.model.layers[2].mlp.up_proj.weight.data[3, 5] += 0.05
    layers = reordered.model.layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp
    edited.save_pretrained(moved)
    for other in (moved, sare.load_model(reordered, tiny.tokenizer())):
        with pytest.raises(sare.SareError, match="weights differ"):
            sare.score(traces(1, 7), other, tmp_path / "none", detector=detector)
    assert not (tmp_path / "none").exists()


def test_an_adapter_makes_another_model(detector, tiny_folder, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = tiny.model("llama")
    base.name_or_path = tiny_folder
    get_peft_model(base, LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path / "one")
    first, copy = (
        sare.load_model(folder)
        for folder in (tmp_path / "one", shutil.copytree(tmp_path / "one", tmp_path / "two"))
    )
    assert weights_checksum(first.name, first.revision) == weights_checksum(copy.name, copy.revision)
    with pytest.raises(sare.SareError, match="weights differ"):
        detector.check(first, "a", "x")


def test_a_ready_made_detector_is_found_by_its_models_name(detector, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(detector_file, "DETECTORS", tmp_path)
    detector.save(tmp_path / "owner/tiny-1.7B.json")
    (folder := tmp_path / "models/tiny-1.7B").mkdir(parents=True)
    for name in ("owner/tiny-1.7B", "TINY-1.7b", folder):
        assert repr(sare.load_detector(name)) == repr(detector)
    for name in ("other/tiny-1.7B", "owner/large", tmp_path, ""):
        with pytest.raises(sare.SareError, match=r"There is one for: owner/tiny-1\.7B\."):
            sare.load_detector(name)


def test_fitting_on_a_shared_copy_says_what_to_do(tmp_path, capsys):
    assert command("fit", next(RECORDED.glob("*360M*")), "--out", tmp_path / "d.json") == 1
    said = capsys.readouterr().err
    assert (
        "shared copy" in said
        and "sare run --model HuggingFaceTB/SmolLM2-360M-Instruct --dataset gsm8k" in said
    )


def test_a_detector_of_format_1_can_be_saved_again(tmp_path):
    folder = SOURCES / "tests/support/format_1"
    sare.load_detector(folder / "detector.json").save(tmp_path / "d.json")
    run = sare.load_run(folder / "run")
    np.testing.assert_allclose(
        sare.load_detector(tmp_path / "d.json").p_wrong(run), run.traces["p_wrong"], atol=1e-3
    )


def places(value, path=()):
    """Every field of a file, with the first two items of each list."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
    is_long = isinstance(value, list) or path[-1:] in (("folds",), ("counts",))
    for key, item in list(items)[: 2 if is_long else None]:
        yield from [(*path, key), *places(item, (*path, key))]


@settings(max_examples=60)
@given(st.data())
def test_a_damaged_file_is_refused_or_still_works(saved, training, tmp_path_factory, data):
    content = json.loads(saved.read_text())
    *path, key = data.draw(st.sampled_from(list(places(content))))
    holder = content
    for step in path:
        holder = holder[step]
    holder[key] = data.draw(st.sampled_from([None, "x", -7, [], {}, [1.0], float("nan"), True]))
    if data.draw(st.booleans()):
        del holder[key]
    (file := tmp_path_factory.getbasetemp() / "damaged.json").write_text(json.dumps(content))
    try:
        damaged = sare.load_detector(file)
        found = damaged.assess(sare.load_run(training.path, 2))
    except sare.SareError as error:
        assert "damaged" in str(error) or "was made for" in str(error)
    else:
        assert (found["p_wrong"].between(0, 1) == (found["why_unscored"] == "")).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "must be of type dict"),
        (lambda text: text.replace('"detector_format": 2', '"detector_format": 3'), "format 3.*Upgrade"),
        (lambda text: text.replace('"limits"', '"limit"'), "lacks 'limits'"),
    ],
)
def test_a_newer_or_cut_off_file_is_refused(saved, tmp_path, change, cause):
    (tmp_path / "d.json").write_text(change(saved.read_text()))
    with pytest.raises(sare.SareError, match=cause):
        sare.load_detector(tmp_path / "d.json")


def texts(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in texts(item)]
    return [value] if isinstance(value, str) else []


def test_the_manual_lists_the_ready_made_detectors():
    section = (SOURCES / "book/detector.md").read_text().split("## Ready-made")[1].split("\n## ")[0]
    listed = dict(re.findall(r"^\| `(.+?)` \|.+\| (.+) \|$", section, re.MULTILINE))
    assert listed and listed.keys() == detector_file.ready_made().keys()
    for name, learned_steps_from in listed.items():
        assert (sare.load_detector(name).step_stack is None) == (learned_steps_from == "None")


@pytest.mark.parametrize("name", detector_file.ready_made())
def test_a_ready_made_detector_is_of_a_recorded_run_and_holds_no_question(name):
    file, detector = detector_file.ready_made()[name], sare.load_detector(name)
    assert detector.model == name and detector.weights and detector.limits and file.stat().st_size < 2e6
    assert detector.stack.groups == tuple(DESIGN)
    for folder, count in detector.trained_on.items():
        run = sare.load_run(RECORDED / plain_name(name) / folder)
        assert run.measured_by == (name, detector.revision, detector.steps)
        assert len(sare.Cases(run.traces, run.steps).traces) == count
        for kind, template in run.manifest["templates"].items():
            assert template in "{question}".join(detector.prompts[kind][:2])
    in_prompts = {text for prompt in detector.prompts.values() for text in prompt[:2]}
    assert max(map(len, set(texts(json.loads(file.read_text()))) - in_prompts)) < 50
