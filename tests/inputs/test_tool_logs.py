"""What batch jobs and evaluation harnesses write."""

import json

import pandas as pd
import pytest

from sare_utils import SareError
from tests.inputs.test_traces import request, result, sample


def test_a_harness_that_cannot_match_reasoning_does_not_make_it_wrong(load):
    texts = [r"Adding gives \boxed{5}.", r"Adding gives \boxed{6}.", "V"]
    traces = load([sample(n, text, float(n == 2), target="5") for n, text in enumerate(texts)])
    assert traces["correct"].tolist() == [True, False, True]
    assert traces["given_correct"].tolist() == [False, False, True]


def test_a_files_own_verdict_stands(load):
    rows = [
        {"question": "q", "response": r"\boxed{5}", "gold": "5", "correct": each} for each in (False, None)
    ]
    traces = load(rows)
    assert traces["correct"].tolist() == [False, True] and traces["given_correct"].tolist() == [False, None]


@pytest.mark.parametrize(
    ("target", "metric", "verdicts"),
    [
        ("0", "prompt_level_strict_acc", [False, True]),
        ("assert f() == 0", "pass@1", [False, True]),
        ("0", "a_metric_of_ones_own", [None, None]),
        ("Le chat dort.", "bleu", [None, None]),
    ],
)
def test_a_target_that_is_no_answer_is_not_graded_against(load, target, metric, verdicts):
    samples = [sample(n, text, None, target=target) for n, text in enumerate(["The answer is 0", "A poem"])]
    for n, each in enumerate(samples):
        del each["exact_match"]
        each[metric] = bool(n)
    traces = load(samples)
    assert traces["correct"].tolist() == verdicts and traces["gold"].isna().all()


def test_a_listed_target_gives_aliases(load):
    (trace,) = load([sample(0, "The answer is Roma.", 0.0, target="['Rome', 'Roma']")]).itertuples()
    assert (trace.gold, trace.correct) == ("Rome", True)


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_request_that_a_gpu_repeated_counts_once(load, repeats):
    counts = [repeats, 2 * repeats, 2 * repeats, repeats]
    samples = [sample(n, "", 1.0, resps=[[f"try {k}" for k in range(c)]]) for n, c in enumerate(counts)]
    traces = load(samples)
    assert len(traces) == 4 * repeats and traces["given_correct"].notna().all() == (repeats == 1)


def test_thinking_that_the_harness_removed_is_pointed_out(load, caplog):
    prompt = "2 + 3?\n<think>\n"
    load([sample(0, "Add.</think>#### 5", 1.0, prompt)])
    assert "think_end_token" not in caplog.text
    assert load([sample(0, "#### 5", 1.0, prompt)])["correct"][0] and "think_end_token" in caplog.text


def test_log_probabilities_do_not_count_towards_a_rows_limit(load, write):
    token = {"token": "five", "logprob": -0.1, "bytes": [102, 105, 118, 101]}
    logprobs = {"content": [token | {"top_logprobs": [token] * 20}] * 1000}
    rows = [result("a", {"message": {"content": "five"}, "logprobs": logprobs})]
    assert len(json.dumps(rows)) > 10**6
    assert load(rows, requests=write([request("a", prompt="q")], "in.jsonl"))["response"][0] == "five"
    assert len(load([{"question": "q", "response": "five", "debug": "x" * 10**6}])) == 1


def test_golds_and_verdicts_are_joined_to_a_batch_jobs_output(load, write, caplog):
    five, six = {"text": "The answer is 5"}, {"text": "The answer is 6"}
    results = [result("2", five, six), result("1", six), result("3"), result("4", five)]
    asked = write([request(name, prompt="q") for name in "1234"], "in.jsonl")

    def verdicts(golds, **options):
        return load(results, requests=asked, golds=golds, **options)["correct"].tolist()

    assert verdicts(write("custom_id,answer\n1,6\n2,5\n3,5\n", "g.csv")) == [True, False, True, None, None]
    assert "1 of 5 traces have no row" in caplog.text
    assert verdicts(pd.DataFrame({"id": [1], "key": [5]}), columns={"gold": "key"})[2] is False
    given = pd.DataFrame({"custom_id": ["2-1", "1"], "is_correct": [True, False]})
    assert verdicts(given) == [None, True, False, None, None]
    assert verdicts(pd.DataFrame({"custom_id": [2], "correct": [[0, 1]]}))[:2] == [False, True]
    for golds, cause in [
        ({"custom_id": [2], "correct": [True]}, "'2' has 2 responses"),
        ({"custom_id": [1, 1], "gold": [5, 6]}, "row 2 gives '1' another answer"),
        ({"custom_id": ["x"], "gold": [5]}, "none of its ids"),
        ({"custom_id": [1], "note": ["x"]}, "named gold or is_correct"),
    ]:
        with pytest.raises(SareError, match=cause):
            verdicts(pd.DataFrame(golds))


INSPECT_SAMPLE = {"id": 1, "epoch": 1, "input": "q", "target": "5", "messages": [], "output": {"choices": []}}
INSPECT = {"version": 2, "status": "success", "eval": {"task": "t"}, "plan": {}}


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("a.eval", b"PK", "Inspect log"),
        ("a.json", json.dumps(INSPECT | {"samples": [INSPECT_SAMPLE]}), "Inspect log"),
        ("a.json", json.dumps(INSPECT), "Inspect log"),
        ("a.jsonl", [{"custom_id": "a", "result": {"type": "succeeded", "message": {}}}], "Anthropic batch"),
        ("a.jsonl", [{"custom_id": "a", "params": {"messages": []}}], "Anthropic batch"),
        ("a.jsonl", [{"key": "a", "response": {"candidates": []}}], "Gemini batch"),
    ],
    ids=range(6),
)
def test_a_log_that_is_not_read_is_named(load, name, content, format_name):
    with pytest.raises(SareError, match=format_name):
        load(content, name)
