"""Reading other people's traces: tables as people save them, and other tools' logs."""

import csv
import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sare_utils import SareError, load_problems, load_traces

ROWS = [
    {"id": "007", "question": "2 + 3?", "response": ' Add; "carry".\nA: 5', "gold": "5", "is_correct": True},
    {"id": "008", "question": "2 + 3?", "response": "NA", "gold": "None", "is_correct": False},
    {"id": "009", "question": "Half of 7?", "response": "It is 3.5\n", "gold": "3.5"},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def spreadsheet(rows, separator=";"):
    """As a spreadsheet saves it: a BOM, a title, capitals, blank rows and CRLF."""
    text, names = io.StringIO(), list(rows[0])
    writer = csv.writer(text, delimiter=separator)
    writer.writerows([["Model response", *[""] * len(names[1:])], [], [name.upper() for name in names]])
    for row in rows:
        cells = [row.get(name, "") for name in names]
        writer.writerows([[str(c).upper() if isinstance(c, bool) else c for c in cells], [""] * len(names)])
    return "\ufeff" + text.getvalue()


def test_text_stays_text_and_a_missing_verdict_is_worked_out(load):
    traces = load(ROWS)
    assert traces["id"].tolist() == ["007", "008", "009"] and traces["gold"][1] == "None"
    assert traces["response"].tolist() == [row["response"] for row in ROWS]
    assert traces["correct"].tolist() == [True, False, True]
    assert traces["problem_id"][0] == traces["problem_id"][1] != traces["problem_id"][2]


RENAMED = {"question": "Problem", "response": "COMPLETION", "gold": "Ground Truth", "is_correct": "Correct"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", spreadsheet(ROWS)),
        ("a.tsv", spreadsheet(ROWS, "\t")),
        ("a.csv", pd.DataFrame(ROWS).to_csv()),
        ("a.parquet", pd.DataFrame(ROWS).to_parquet()),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.json", json.dumps({"model": "m", "results": ROWS})),
        ("a.jsonl", lines(pd.DataFrame(ROWS).to_dict("records"))),
        ("a.jsonl.gz", gzip.compress(lines(ROWS).encode(), mtime=0)),
        ("a.jsonl", lines({RENAMED.get(key, key): cell for key, cell in row.items()} for row in ROWS)),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_file_as_people_save_it_gives_the_clean_table(load, name, content):
    pd.testing.assert_frame_equal(load(content, name), load(ROWS))


@given(st.text(st.sampled_from('ab ,;\t\n"=é'), min_size=1).filter(str.strip), st.sampled_from(",;\t"))
def test_any_response_survives_a_spreadsheet(tmp_path_factory, response, separator):
    file = tmp_path_factory.getbasetemp() / "survives.csv"
    file.write_bytes(spreadsheet([{"question": "q", "response": response}], separator).encode())
    assert load_traces(file)["response"].tolist() == [response]


def test_two_candidates_are_refused_until_one_is_named(load):
    rows = [{"question": "q", "completion": "one", "output": "two", "answer": "9", "gold": "1"}]
    with pytest.raises(SareError, match=r"completion and output could each be the response.*--column"):
        load(rows)
    (trace,) = load(rows, columns={"response": "Output"}).itertuples()
    assert (trace.response, trace.gold) == ("two", "1")


def test_steps_messages_and_thinking(load):
    ask, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": "5", "reasoning": "hm"}
    rows = [
        {"problem": "q", "steps": ["one", "two"], "first_error_step": 1},
        {"messages": [ask, reply]},
        {"prompt": [ask], "completion": [reply]},
    ]
    traces = load(rows)
    assert traces["response"].tolist() == ["one\n\ntwo", *["<think>\nhm\n</think>\n\n5"] * 2]
    assert traces["messages"].tolist() == [None, [ask], [ask]] and traces["first_error_step"][0] == 1
    assert traces["correct"].isna().all()
    pd.testing.assert_frame_equal(load(pd.DataFrame(rows[:2]).to_csv(), "a.csv"), traces[:2])


def test_repeated_ids_lose_no_row(load):
    rows = [{"id": name, "question": "q", "response": "r"} for name in (1, 1, "1#2", 1.0)]
    assert load(rows)["id"].tolist() == ["1", "1#3", "1#2", "1#4"]


def test_the_kind_is_guessed_or_named(load, tmp_path):
    rows = [
        {"question": f"q{gold}", "response": "The answer is 7.0", "gold": gold} for gold in ("7", "8", "None")
    ]
    assert load(rows)["correct"].tolist() == [True, False, False]
    assert not load(rows, kind="text")["correct"].any()
    assert set(load_problems(tmp_path / "a.jsonl", kind="text")["gold"]) == {"7", "8", "None"}
    named = load_problems(tmp_path / "a.jsonl", kind="text", columns={"gold": "response"})
    assert set(named["gold"]) == {"The answer is 7.0"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "a.jsonl: it has no rows"),
        ([{"question": "q", "reply": "r"}], "named response.*It has: question, reply"),
        ([{"response": "r"}], "named question or prompt or messages"),
        (lines(ROWS[:1]) + '{"question": "q"\n' + lines(ROWS), "starts on line 2 is broken"),
        ([*ROWS, {"response": "r"}], "line 4: it needs a question"),
        ([ROWS[0] | {"is_correct": "maybe"}], "line 1: is_correct must be true, false or empty"),
        ([ROWS[0] | {"steps": ["elsewhere"]}], "line 1: Step 1 is not in the response"),
        ([ROWS[0] | {"steps": 3}], "line 1: steps must be a list"),
        ([ROWS[0] | {"steps": ["Add"], "first_error_step": 1}], "line 1: first_error_step"),
        ([ROWS[0] | {"response": ["a", "b"]}], "line 1: it has 2 responses, and is_correct has 1"),
        ([ROWS[0] | {"response": "x" * 10**6}], "line 1 is over the limit of 1,000,000 characters"),
        ([ROWS[0] | {"response": "\ud83d"}], "line 1 holds half of a character"),
        ([ROWS[2], ROWS[2] | {"gold": "3,5"}], "line 2.*decimal point"),
        ([{"messages": ["hello"]}], "line 1: a field is missing, or has another shape"),
    ],
    ids=lambda value: "" if len(str(value)) > 60 else None,
)
def test_a_bad_file_names_its_row_and_fault(load, content, cause):
    with pytest.raises(SareError, match=cause):
        load(content)


def request(name, **body):
    return {
        "custom_id": name,
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "m", **body},
    }


def result(name, *choices, **changes):
    body = {"model": "owner/writer", "choices": list(choices)}
    return {"custom_id": name, "response": {"status_code": 200, "body": body}, "error": None} | changes


def test_a_batch_jobs_output_is_joined_to_its_requests(load, tmp_path, caplog):
    turns = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "q"}]},
    ]
    asked = [request(name, messages=turns) for name in "abdeg"] + [
        request("c", prompt="Q: "),
        request("f", input="q"),
    ]
    (tmp_path / "in.jsonl").write_text(lines(asked))
    output = [{"type": "message", "content": [{"type": "output_text", "text": "six"}]}]
    results = [
        result(
            "b", {"message": {"content": "one", "reasoning_content": "hm"}}, {"message": {"content": "two"}}
        ),
        result("a", response={"choices": [{"message": {"content": None, "reasoning": "cut off"}}]}),
        result("c", {"text": " three"}),
        result("d", response=None, error={"code": "expired"}),
        result("e", response={"status_code": 400, "body": {"error": {"message": "too long"}}}),
        result("f", response={"status_code": 200, "body": {"output": output}}),
    ]
    traces = load(results, requests=tmp_path / "in.jsonl").set_index("id")
    assert traces["response"].to_dict() == {
        "b-0": "<think>\nhm\n</think>\n\none", "b-1": "two", "a": "<think>\ncut off", "c": " three", "d": "",
        "e": "", "f": "six",
    }  # fmt: skip
    assert traces["messages"]["a"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "q"},
    ]
    assert traces["prompt"]["c"] == "Q: " and traces["written_by"]["c"] == "owner/writer"
    assert traces.index[traces["unmeasured"] != ""].tolist() == ["d", "e"]
    assert "1 of 7 requests have no result" in caplog.text
    for content, options, cause in [
        (results, {}, "--requests FILE"),
        (asked, {}, "Score the output"),
        ([result("z")], {"requests": tmp_path / "in.jsonl"}, "line 1: no request has the custom_id 'z'"),
    ]:
        with pytest.raises(SareError, match=cause):
            load(content, **options)


def sample(number, response, match, prompt="Question: 2 + 3?\nAnswer:", **changes):
    return {
        "doc_id": number, "doc": {"question": "2 + 3?"}, "target": "Add.\n#### 5",
        "arguments": {"gen_args_0": {"arg_0": prompt, "arg_1": {"until": ["Question:"]}}},
        "resps": [[response]], "filtered_resps": ["5"], "filter": "strict-match", "exact_match": match,
    } | changes  # fmt: skip


def test_a_harness_log_gives_each_sample_once(load):
    chat = [json.dumps([{"role": "user", "content": "q"}])]
    strict = [sample(0, " It is 5.", 0.0), sample(1, " 6\n#### 6", 0.0, chat)]
    flexible = [sample(0, " It is 5.", 1.0, filter="flexible"), strict[1] | {"filter": "flexible"}]
    voted = load([sample(2, "", 1.0, resps=[["#### 5", "#### 4"]])])
    assert voted["id"].tolist() == ["2-0", "2-1"] and voted["correct"].tolist() == [True, False]
    traces = load([*strict, *flexible])
    assert traces["id"].tolist() == ["0", "1"] and set(traces["gold"]) == {"5"}
    assert traces["correct"].tolist() == [True, False]
    assert (traces["prompt"][0], traces["response"][0]) == ("Question: 2 + 3?\nAnswer:", " It is 5.")
    assert traces["messages"][1] == [{"role": "user", "content": "q"}]
    with pytest.raises(SareError, match="likelihoods"):
        load([sample(0, ["-1.5", "False"], 0.0)])
