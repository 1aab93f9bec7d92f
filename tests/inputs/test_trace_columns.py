"""The right column is scored, in the layouts that public files have, or the file is refused."""

import json
import logging

import datasets
import pandas as pd
import pytest

from sare_utils import SareError, load_traces
from sare_utils.inputs.traces import traces_digest

QUESTION = "What is 6 times 7?"
REFERENCE, RIGHT, WRONG = (
    r"Six sevens make \boxed{42}.",
    r"I add and get \boxed{42}.",
    r"I add and get \boxed{41}.",
)
THOUGHT = "Five sevens are 35, and one more is needed."
THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"
ASK = {"role": "user", "content": QUESTION}
PROBLEM = {"problem": QUESTION, "answer": "42"}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.fixture(params=["jsonl", "parquet", "pandas csv", "datasets csv", "Dataset", "DataFrame"])
def load_as(request, load, tmp_path):
    """Load rows after a trip through one of the ways in which people hold them."""

    def saved_and_loaded(rows, **options):
        if request.param == "jsonl":
            return load(rows, **options)
        if request.param == "pandas csv":
            return load(pd.DataFrame(rows).to_csv(), "a.csv", **options)
        data = datasets.Dataset.from_list(rows)
        if request.param == "parquet":
            return load(data.to_pandas().to_parquet(), "a.parquet", **options)
        if request.param == "datasets csv":
            data.to_csv(tmp_path / "a.csv")
            return load_traces(tmp_path / "a.csv", **options)
        return load_traces(data if request.param == "Dataset" else data.to_pandas(), **options)

    return saved_and_loaded


@pytest.mark.parametrize(
    "cells",
    [
        {"prediction": WRONG},
        {"Model Answer": WRONG},
        {"code": [WRONG], "pred": ["41"], "report": [None]},
        {"generations": [WRONG]},
        {"generations": [WRONG], "messages": [ASK, reply(RIGHT)]},
        {"outputs": [{"text": WRONG, "index": 0}]},
        {"response": WRONG, "prediction": "41"},
    ],
    ids=lambda cells: "+".join(cells),
)
def test_the_models_text_is_scored_and_not_the_reference(load_as, cells):
    (trace,) = load_as([PROBLEM | {"solution": REFERENCE} | cells]).itertuples()
    assert (trace.response, trace.correct) == (WRONG, False) and trace.messages in (None, [ASK])


@pytest.mark.parametrize(
    ("chosen", "rival", "cell"),
    [
        ("solution", "messages", [ASK, reply(WRONG)]),
        ("solution", "qwen_7b", WRONG),
        ("solution", "llm_answer", "41"),
        ("solution", "prediction", "41"),
        ("solution", "prediction", "4"),
        ("solution", "code", WRONG),
        ("solution", "attempts", [WRONG]),
        ("text", "prediction", WRONG),
        ("output", "prediction", WRONG),
        ("output", "messages", [ASK, reply(WRONG)]),
        ("response", "generations", [WRONG]),
    ],
)
def test_two_plausible_responses_are_refused_until_one_is_named(load_as, chosen, rival, cell):
    rows = [PROBLEM | {chosen: REFERENCE, rival: cell}]
    with pytest.raises(SareError, match=f"{chosen} and {rival} could each be the response"):
        load_as(rows)
    assert load_as(rows, columns={"response": rival})["correct"].tolist() == [False]
    (trace,) = load_as(rows, columns={"response": chosen}).itertuples()
    assert trace.response == REFERENCE and trace.messages in (None, [ASK])


@pytest.mark.parametrize(
    "cells",
    [
        {},
        {"predicted_answer": "41", "source": "AMC 12", "level": "Level 5"},
        {"reference_solution": REFERENCE},
        {"messages": [ASK, reply(WRONG)]},
    ],
)
def test_a_solution_with_no_rival_is_the_response(load, cells):
    assert load([PROBLEM | {"solution": WRONG} | cells])["response"].tolist() == [WRONG]


@pytest.mark.parametrize(
    ("responses", "verdicts"),
    [("generations", "correctness_math_verify"), ("code", "score"), ("response", "is_correct")],
)
def test_a_list_of_responses_gives_a_trace_for_each(load_as, responses, verdicts):
    rows = [
        PROBLEM | {"uuid": "u", responses: [RIGHT, WRONG, RIGHT], verdicts: [True, False, False]},
        PROBLEM | {"uuid": "v", responses: [WRONG], verdicts: [False]},
    ]
    traces = load_as(rows)
    assert traces["id"].tolist() == ["u-0", "u-1", "u-2", "v"] and traces["row"].tolist() == [0, 1, 2, 3]
    assert traces["response"].tolist() == [RIGHT, WRONG, RIGHT, WRONG]
    assert traces["given_correct"].tolist() == traces["correct"].tolist() == [True, False, False, False]


def test_each_response_in_a_list_may_bring_its_verdict(load_as):
    samples = [{"response": RIGHT, "correct": False}, {"response": WRONG, "correct": True}]
    assert load_as([PROBLEM | {"generations": samples}])["correct"].tolist() == [False, True]


def test_lists_that_do_not_pair_up_or_could_be_steps_are_refused(load):
    with pytest.raises(SareError, match="line 1: it has 2 responses, and is_correct has 3"):
        load([PROBLEM | {"responses": [RIGHT, WRONG], "correct": [1, 0, 1]}])
    with pytest.raises(SareError, match="must be texts or messages"):
        load([PROBLEM | {"output": [101, 7]}])
    rows = [PROBLEM | {"solution": [THOUGHT, RIGHT]}]
    with pytest.raises(SareError, match="several responses or the steps of one"):
        load(rows)
    assert load(rows, columns={"steps": "solution"})["steps"].tolist() == [[THOUGHT, RIGHT]]


def test_rewards_that_are_no_verdicts_and_a_response_that_is_json_stay_what_they_are(load):
    traces = load([PROBLEM | {"responses": [RIGHT, WRONG], "scores": [0.2, 0.9]}])
    assert traces["correct"].tolist() == [True, False] and traces["given_correct"].isna().all()
    assert load([PROBLEM | {"response": '["a", "b"]'}])["response"].tolist() == ['["a", "b"]']


@pytest.mark.parametrize(
    "cells",
    [
        {"reasoning": THOUGHT, "response": RIGHT},
        {"reasoning": THOUGHT, "output": [RIGHT]},
        {"reasoning": THOUGHT, "prediction": RIGHT},
        {"reasoning": THOUGHT, "response": THINKING + RIGHT},
        {"reasoning": [THOUGHT], "generations": [RIGHT]},
        {"reasoning": THOUGHT, "messages": [ASK, reply(RIGHT)]},
        {"messages": [ASK, reply(RIGHT, thinking=THOUGHT)]},
        {"messages": [ASK, reply(RIGHT, thinking=THOUGHT)], "response": RIGHT},
        {"messages": [ASK, reply(THOUGHT, channel="analysis"), reply(RIGHT, channel="final")]},
        {"response": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": RIGHT}]},
    ],
    ids=lambda cells: "+".join(cells),
)
def test_thinking_is_kept(load_as, cells):
    if "messages" in cells:  # Arrow takes a struct's fields from all of a list's items
        cells = cells | {"messages": [dict.fromkeys(cells["messages"][-1]) | m for m in cells["messages"]]}
    assert load_as([PROBLEM | cells])["response"].tolist() == [THINKING + RIGHT]


def test_what_may_be_someone_elses_thinking_is_refused_and_a_setting_is_not_thinking(load):
    rows = [PROBLEM | {"cot": THOUGHT, "response": RIGHT}]
    with pytest.raises(SareError, match="cot could be the model's thinking"):
        load(rows)
    assert load(rows, columns={"thinking": "cot"})["response"][0] == THINKING + RIGHT
    assert load(rows, columns={"thinking": ""})["response"][0] == RIGHT
    others = {"reasoning": "high", "gt_cot": THOUGHT, "judge_reasoning": THOUGHT}
    assert load([PROBLEM | {"response": RIGHT} | others])["response"][0] == RIGHT


@pytest.mark.parametrize("text", ["reasoning", "response"])
def test_a_models_answer_is_not_its_own_gold(load, text):
    row = {"question": QUESTION, text: WRONG, "answer": "41"}
    for label in ("label", "actual_answer", "Answer (GT)", "ground_truth_label", "refAnswer"):
        with pytest.raises(SareError, match=r"answer and .* could each be the gold"):
            load([row | {label: "42"}])
    assert load([row | {"label": "42"}], columns={"gold": "label"})["correct"].tolist() == [False]
    assert load([row | {"gt": "42"}])["correct"].tolist() == [False]


def test_a_single_row_of_lists_is_no_table(load):
    row = {"messages": [ASK, reply("One. Two.")], "steps": ["One.", "Two."]}
    assert load([row])["steps"].tolist() == [row["steps"]]
    thinking = {"reasoning": ["One thing.", "Another."], "response": RIGHT}
    assert "One thing.\n\nAnother.\n</think>" in load([PROBLEM | thinking])["response"][0]


def test_sharegpt_turns(load_as):
    turns = [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": RIGHT}]
    (trace,) = load_as([{"system": "Be brief.", "conversations": turns}]).itertuples()
    assert trace.messages == [{"role": "system", "content": "Be brief."}, ASK] and trace.response == RIGHT


def test_golds_in_lists_and_within_a_column(load_as):
    rows = [{"question": "Where?", "response": "The answer is Roma.", "golden_answers": ["Rome", "Roma"]}]
    (trace,) = load_as(rows).itertuples()
    assert (trace.gold, trace.aliases, trace.correct) == ("Rome", ["Roma"], True)
    rows = [{"prompt": [ASK], "responses": [RIGHT, WRONG], "reward_model": {"ground_truth": "42"}}]
    assert load_as(rows, columns={"gold": "reward_model.ground_truth"})["correct"].tolist() == [True, False]


def test_steps_keep_their_roles(load_as, load):
    row = PROBLEM | {"steps": ["It's one", 'Say "two"\nnow', "three"], "step_roles": ["Read", "Plan", "Read"]}
    (trace,) = load_as([row]).itertuples()
    assert (trace.steps, trace.step_roles) == (row["steps"], row["step_roles"])
    with pytest.raises(SareError, match="line 1: it has 3 steps, and 1 step_roles"):
        load([row | {"step_roles": ["Read"]}])


@pytest.mark.parametrize("orient", ["columns", "records"])
@pytest.mark.parametrize("gold", ["42", None])
def test_a_table_from_generate_keeps_what_it_knew(load, orient, gold):
    made = {"question": QUESTION, "gold": gold, "response": RIGHT, "answer": "42", "parsed": False}
    made["problem_id"] = "p"
    verdict = gold and False
    table = pd.DataFrame([made | {"correct": verdict, "correct_paper": gold and True}] * 2)
    for trace in load(table.to_json(orient=orient), "a.json").itertuples():
        assert (trace.parsed, trace.correct, trace.gold) == (False, verdict, gold)
        assert trace.correct_paper == (gold and True)


def test_the_chosen_and_the_unused_columns_are_logged(load, caplog):
    caplog.set_level(logging.INFO, "sare_utils")
    load([PROBLEM | {"solution": REFERENCE, "Prediction": WRONG, "tags": ["easy"], "level": 5}])
    said = "question=problem, response=Prediction, gold=answer. Text columns not used: solution, tags."
    assert said in caplog.text


def test_a_files_digest_follows_what_it_says_and_not_our_grader(load):
    row = {"id": "a", "question": QUESTION, "steps": [RIGHT], "gold": "42"}
    traces = load([row])
    assert traces_digest(traces.assign(correct=False, answer="7", parsed=False)) == traces_digest(traces)
    changes = [{}, {"is_correct": True}, {"gold": "7"}, {"step_roles": ["Read"]}, {"step_roles": ["Plan"]}]
    assert len({traces_digest(load([row | change])) for change in changes}) == len(changes)


def test_the_written_cases(real_data, load):
    cases = map(json.loads, (real_data / "cases/text.jsonl").read_text().splitlines())
    kinds = ("thinking opened by the prompt", "a reasoning column", "a list of one")
    ours = [case for case in cases if case["call"] == "load_traces" and case["kind"].startswith(kinds)]
    assert len(ours) == 6
    for case in ours:
        traces, expected = load(case["args"]["jsonl_rows"]), dict(case["expected"])
        assert expected.pop("response_holds", "") in traces["response"][0]
        assert {name: traces[name].tolist() for name in expected} == expected


def test_real_samples_in_their_authors_layout_and_real_roles(real_data, load):
    flat = pd.read_json(real_data / "trajectories/math_qwen25.jsonl", lines=True, dtype=False)
    rows = [
        {"question": question, "solution": REFERENCE, "gt": own["source_gold"].iloc[0]}
        | {"code": own["response"].tolist(), "pred": own["source_prediction"].tolist()}
        | {"score": own["is_correct"].tolist()}
        for question, own in flat.groupby("question", sort=False)
    ]
    traces = load(rows)
    assert traces["response"].tolist() == flat["response"].tolist() and traces["correct"].sum() == 728
    roles = load_traces(real_data / "trajectories/r1_sat_roles.jsonl")
    assert roles["step_roles"].map(len).sum() == roles["steps"].map(len).sum() == 3125
