"""A problem's options, passages and other columns reach the model, and its gold never does."""

import gzip
import json
import logging

import datasets
import pandas as pd
import pytest

import sare_utils as sare
from sare_utils.cli.arguments import main
from sare_utils.inputs.problems import problems_digest
from sare_utils.text import prompts
from tests.inputs.test_traces import request, result

QUICK = {"max_new_tokens": 4, "retries": 0}
LISTED = "Which barks?\nOptions:\nA. cat\nB. dog\nC. cow"


def turns(source, prompt="{question}", **options):
    problems = sare.load_problems(source, prompt=prompt, **options).to_dict("records")
    return [
        prompts.user_turn(
            p["question"], p["kind"], prompt, p["choices"], p.get("context"), p.get("other_columns")
        )
        for p in problems
    ]


@pytest.mark.parametrize("names", ["A,B,C,D", "Option A,Option B,Option C,x", "choice_1,choice_2,choice_3,x"])
@pytest.mark.parametrize("gold", ["B", "dog"])
def test_option_columns_reach_the_model(write, names, gold):
    file = write(f"question,{names},answer\nWhich barks?,cat,dog,cow,,{gold}\n", "a.csv")
    assert turns(file) == [LISTED] and sare.load_problems(file)["gold"][0] == "B"


def test_options_are_given_once_wherever_the_prompt_puts_them(write):
    file = write("question,A,B,C,answer\nWhich barks?,cat,dog,cow,B\n", "a.csv")
    assert turns(file, "{question} {A}, {B} or {C}?") == ["Which barks? cat, dog or cow?"]
    assert turns(file, "{choices}\n{question}") == ["A. cat\nB. dog\nC. cow\nWhich barks?"]
    lettered = {"question": "Which barks?", "options": {"B": "dog", "A": "cat", "C": "cow"}, "answer": "dog"}
    assert turns(write([lettered])) == [LISTED]


def test_a_gold_may_be_its_options_position(write):
    def golds(*answers, options=("1", "2", "3")):
        rows = [{"question": f"q{n}", "choices": options, "response": "r", "answer": n} for n in answers]
        found = sorted(sare.load_problems(write(rows))["gold"])
        assert sorted(sare.load_traces(write(rows))["gold"]) == found
        return found

    assert golds(0, 2) == ["A", "C"] and golds(1, 2) == ["A", "B"]
    assert golds(0, 2, options=("2", "0", "7")) == ["A", "B"]


def test_columns_that_only_look_like_options(write):
    assert turns(write("question,a,b,answer\nWhat is 2 + 3?,2,3,5\n", "a.csv")) == ["What is 2 + 3?"]
    with pytest.raises(sare.SareError, match="line 3: the option B is empty"):
        turns(write("question,A,B,C,answer\nq,x,y,z,C\nr,x,,z,C\n", "a.csv"))


def test_a_context_reaches_the_model_and_tells_problems_apart(write):
    rows = [{"question": "Who?", "passage": text, "answer": "Ann"} for text in ("Ann {ran}.", "Ann sat.", "")]
    assert sorted(turns(write(rows))) == ["Ann sat.\n\nWho?", "Ann {ran}.\n\nWho?", "Who?"]
    for name in ("context", "passage"):
        assert sorted(turns(write(rows), f"{{question}}|{{{name}}}")) == [
            "Who?|",
            "Who?|Ann sat.",
            "Who?|Ann {ran}.",
        ]
    assert turns(write(rows), columns={"context": ""}) == ["Who?"]
    with pytest.raises(sare.SareError, match="no column holds one"):
        turns("builtin", "{context} {question}")


def test_only_braces_that_name_a_column_are_filled_and_the_gold_is_never_given(write, caplog):
    caplog.set_level(logging.INFO, "sare_utils")
    file = write([{"question": "{hint}?", "Hint": "h", "number": 3, "answer": "7", "source": "s"}])
    kept = r" \boxed{} \boxed{hint} {answer} {gold} {other} {'a': 1}"
    assert turns(file, "{question} {hint}" + kept) == ["{hint}? h" + kept]
    assert "prompt=Hint. Text columns not used: source." in caplog.text
    assert "{number}" in turns(file, "zero-shot")[0]


def test_a_named_column_is_part_of_a_runs_identity_and_no_other_is(write):
    def digests(prompt):
        tables = [pd.DataFrame([{"question": "q", "answer": 1, "hint": hint}]) for hint in "ab"]
        own = {problems_digest(sare.load_problems(table, prompt=prompt), prompt) for table in tables}
        copies = {problems_digest(sare.load_problems("gsm8k", file=t, prompt=prompt), prompt) for t in tables}
        return len(own), len(copies)

    assert digests("{question}") == digests("auto") == (1, 1) and digests("{question} {hint}") == (2, 2)
    assert (
        problems_digest(sare.load_problems("builtin", None), "auto") == "fe08b0947a8f8b0b"
    )  # as in version 0.3.0


@pytest.mark.parametrize("name", ["hotpotqa", "musique"])
def test_a_benchmarks_passages_go_only_where_the_prompt_names_them(real_data, name):
    file = real_data / f"benchmarks/{name}_context.jsonl.gz"
    with gzip.open(file, "rt") as stream:
        rows = {row["question"].strip(): row for row in map(json.loads, stream)}
    questions = turns(name, file=file, n=20)
    for question, turn in zip(
        questions, turns(name, "{context}\nQ: {question}", file=file, n=20), strict=True
    ):
        row = rows[question]
        first = row["context"]["title"][0] if name == "hotpotqa" else row["paragraphs"][0]["title"]
        last = (
            row["context"]["sentences"][-1][0]
            if name == "hotpotqa"
            else row["paragraphs"][-1]["paragraph_text"]
        )
        assert turn.startswith(f"{first}: ") and last.strip() in turn and "is_supporting" not in turn


def test_generate_takes_any_table_and_its_traces_can_be_read_back(lm, write):
    rows = [{"problem": "Who?", "context": "Ann ran.", "hint": "A name.", "answer": "Ann"}]
    loaded = sare.load_problems(write(rows)).assign(hint="Mine.")
    for table, hint in [
        (pd.DataFrame(rows), "A name."),
        (datasets.Dataset.from_list(rows), "A name."),
        (loaded, "Mine."),
    ]:
        made = sare.generate(lm, table, prompt="{question} {hint}", **QUICK)
        assert f"Ann ran.\n\nWho? {hint}" in made["prompt"][0] and "other_columns" not in made
    made = sare.generate(lm, sare.load_problems("builtin", 3), **QUICK)
    read = sare.load_traces(write(made.to_json(), "a.json"))
    assert read["parsed"].tolist() == made["parsed"].tolist() == [False] * 3


def test_runs_from_tables_in_memory_keep_passages_out_of_what_is_shared(tiny_folder, tmp_path):
    table = pd.DataFrame([{"question": "Who?", "context": "Ann ran.", "notes": "n", "answer": "Ann"}])
    run = sare.ensure_run(tiny_folder, table, tmp_path, dtype="float32", **QUICK)
    assert "Ann ran.\n\nWho?" in run.traces["prompt"][0]
    assert not {"context", "notes", "other_columns"} & set(run.extra("traces"))
    traces = table.assign(steps=[["One two.", "Three four."]], step_roles=[["Read", "Plan"]], correct=True)
    scored = sare.score(traces, tiny_folder, tmp_path, dtype="float32")
    assert list(scored.traces["step_roles"][0]) == ["Read", "Plan"] and scored.traces["given_correct"][0]


def test_the_command_joins_golds_and_prints_its_columns(tiny_folder, tmp_path, write, capsys):
    files = [
        "--requests",
        write([request("a", prompt="q")], "in.jsonl"),
        "--golds",
        write("custom_id,answer\na,5", "g.csv"),
    ]
    output = write([result("a", {"text": "The answer is 5"})])
    command = ["score", output, *files, "--model", tiny_folder, "--out", tmp_path, "--no-book"]
    assert main(list(map(str, command))) == 0
    said = capsys.readouterr()
    assert "100% right" in said.out and "g.csv: id=custom_id, gold=answer." in said.err
