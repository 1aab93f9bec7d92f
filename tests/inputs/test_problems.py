import gzip
import json
import re

import datasets
import pandas as pd
import pytest

from sare_utils import SareError, load_problems
from sare_utils.inputs import hub, records
from sare_utils.inputs.problems import BENCHMARKS
from sare_utils.text import prompts

CLEAN = 'question,answer\n"Of 1,200 eggs, how many?",1200\nWhat is 7 / 2?,3.5\n'
ROWS = [
    {"question": "Of 1,200 eggs, how many?", "answer": 1200},
    {"question": "What is 7 / 2?", "answer": 3.5},
]


def load(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_problems(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        (
            "a.csv",
            "My quiz\n\n Question ;ANSWER;\nOf 1,200 eggs, how many?;1200;\n;;\nWhat is 7 / 2?; 3.5 ;\n",
        ),
        ("a.tsv", "gold\tproblem\n1200\tOf 1,200 eggs, how many?\n3.5\tWhat is 7 / 2?"),
        ("a.csv", CLEAN + "What is 7 / 2?,3.5\n"),
        ("a=b.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, name, content):
    clean = load(tmp_path, "clean.csv", CLEAN)
    assert sorted(clean["gold"]) == ["1200", "3.5"] and set(clean["kind"]) == {"number"}
    pd.testing.assert_frame_equal(load(tmp_path, name, content), clean)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "question;answer\nHalf of 7?;3,5\n", "line 2.*decimal point"),
        ("a.csv", "question,answer\nOf 1,200 eggs?,1200\n", "line 2 has more cells"),
        ("a.csv", 'question,answer\n"Open,1\nNext,2\n', "line 2.*quote"),
        ("a.csv", "question,answer\nOne?,1\nTwo?,\n", "line 3: the answer is missing"),
        ("a.csv", "text,label\na,b\n", "named question. It has: label, text"),
        ("a.csv", "question,answer,Answer\na,1,2\n", "two columns"),
        ("a.csv", "question,answer\nCafé?,1\n".encode("latin-1"), "UTF-8"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", CLEAN + "Owed?,#REF!\n", "line 4.*not a plain number"),
        ("a.csv", CLEAN + "Total,1203.5\n", "line 4.*totals"),
        ("a.jsonl", '{"question": "a", "answer": 1}\n{"question": ', "line 2"),
        ("a.json", "[1]", "item 1 is not an object"),
        ("a.pkl", b"x", "save it as CSV"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, name, content, cause):
    with pytest.raises(SareError, match=cause):
        load(tmp_path, name, content)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 1000)
    with pytest.raises(SareError, match="over the limit"):
        load(tmp_path, "a.csv.gz", gzip.compress((CLEAN * 100).encode()))
    for shard in "ab":
        (tmp_path / f"{shard}.csv").write_text(CLEAN * 10)
    with pytest.raises(SareError, match="over the limit"):
        load_problems(tmp_path / "*.csv")


@pytest.mark.parametrize(
    ("rows", "kind", "gold"),
    [
        ("a,Yes,", "boolean", "True"),
        ("a,NA,", "text", "NA"),
        ("a,\\pi,", "math", "\\pi"),
        ("a,dog,cat|dog", "choice", "B"),
    ],
)
def test_the_kind_follows_from_the_answers(tmp_path, rows, kind, gold):
    (problem,) = load(tmp_path, "a.csv", f"question,answer,choices\n{rows}").itertuples()
    assert (problem.kind, problem.gold) == (kind, gold)


def test_a_larger_sample_extends_a_smaller_and_the_seed_changes_it():
    small, large = load_problems("builtin", 20), load_problems("builtin", 800)
    pd.testing.assert_frame_equal(small, large[:20])
    assert large["problem_id"].nunique() == 800
    assert set(small["problem_id"]) != set(load_problems("builtin", 20, seed=1)["problem_id"])


def test_builtin_answers_follow_from_their_questions():
    solutions = {
        "off": lambda price, cut: price * (1 - cut / 100),
        "left": lambda held, cut: held * (1 - cut / 100),
        "added|increases": lambda base, rise: base * (1 + rise / 100),
        "triangular": lambda base, height: base * height / 2,
        "earns": lambda wage, hours, days: wage * hours * days,
    }
    for problem in load_problems("builtin", None).itertuples():
        (solve,) = (how for word, how in solutions.items() if re.search(rf"\b({word})\b", problem.question))
        assert solve(*map(int, re.findall(r"\d+", problem.question))) == pytest.approx(int(problem.gold))


@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_hub_and_a_local_copy_give_the_same_sample(real_data, monkeypatch, name):
    file = real_data / f"benchmarks/{name}.jsonl"
    rows = [json.loads(line) for line in file.read_text().split("\n") if line][::-1]

    def load_dataset(hub_id, config, split):
        assert (hub_id, split) == (BENCHMARKS[name].hub_id, BENCHMARKS[name].split)
        subject = [
            row
            for row in rows
            if name != "math" or row["type"].lower().replace(" & ", " and ").replace(" ", "_") == config
        ]
        return datasets.Dataset.from_list(subject)

    monkeypatch.setattr(hub, "dataset_trouble", lambda _: None)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    local = load_problems(name, file=file)
    assert len(local) == (687 if name == "strategyqa" else 800)
    pd.testing.assert_frame_equal(load_problems(name), local)


def test_prompts():
    asked = prompts.user_turn("Is {x} a set?", "choice", "zero-shot", ["yes", "no"])
    assert (
        asked.endswith("Question: Is {x} a set?\nOptions:\nA. yes\nB. no\nSolution:")
        and "Example" not in asked
    )
    assert "If John has 5 apples" in prompts.user_turn("q", "math", "one-shot")
    assert prompts.user_turn("q", "math", r"{question} Use \boxed{}.") == r"q Use \boxed{}."
    with pytest.raises(SareError, match="question"):
        prompts.user_turn("q", "math", "Think hard.")
