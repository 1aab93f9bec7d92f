"""`sare score`, from the file to the stored run."""

import errno
import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import sare_utils as sare
from sare_utils.analysis.ranking import Estimate
from sare_utils.book import tables
from sare_utils.cli import arguments
from sare_utils.model import engine, measurement
from sare_utils.store.run import find_runs
from tests.inputs.test_traces import ROWS, lines, request, result, spreadsheet
from tests.support import oracle, tiny
from tests.support.stored import assert_same, forbid

FP32 = {"dtype": "float32"}
MANY = [{"question": f"Double {n}.", "response": f"Take the {n}.\nDoubled it is {2 * n}."} for n in range(12)]


@pytest.fixture
def score(tiny_folder, tmp_path):
    def write_and_score(content, name="a.jsonl", **options):
        (tmp_path / name).write_bytes((lines(content) if isinstance(content, list) else content).encode())
        return sare.score(tmp_path / name, tiny_folder, tmp_path / "out", **FP32 | options)

    return write_and_score


def test_scored_energies_match_the_oracle(score):
    response = "Step 1: Add 2 and 3.\nStep 2: It is 5, so that is the answer."
    run, tokenizer = score([{"prompt": "Solve it.\n", "response": response}]), tiny.tokenizer()
    ids = tokenizer.encode("Solve it.\n"), tokenizer.encode(response, add_special_tokens=False)
    steps = oracle.step_tokens(tokenizer, response)
    expected = oracle.measure(tiny.model("llama"), *ids, steps, np.zeros((64, 128)))
    np.testing.assert_allclose(run.steps["energy"], expected["profiles"].sum(1), rtol=1e-4)


def test_a_spreadsheet_and_the_python_functions_give_the_same_energies(score, lm, tmp_path):
    clean = score(ROWS)
    assert clean.traces["id"].tolist() == ["007", "008", "009"]
    assert clean.traces["response"][1] == "NA" and clean.traces["gold"][1] == "None"
    assert_same(score(spreadsheet(ROWS), "a.csv"), clean)
    direct = sare.measure(lm, sare.load_traces(tmp_path / "a.jsonl"))
    np.testing.assert_allclose(direct.steps["energy"], clean.steps["energy"], rtol=1e-4)


def test_a_second_call_loads_no_model_and_a_changed_file_is_another_run(score, monkeypatch):
    part, whole = score(MANY, n=5), score(MANY)
    assert part.path == whole.path != score(MANY[1:]).path
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    assert_same(score(MANY, n=5), part)
    assert whole.traces["question"].tolist() == [row["question"] for row in MANY]


def test_rows_that_cannot_be_measured_are_reported_and_the_rest_scored(tiny_folder, tmp_path, capsys):
    texts = {"fine": "Add the two.\nIt is five.", "empty": "", "long": "7 " * 5000}
    asked = [request(name, prompt="2 + 3?") for name in [*texts, "=failed"]]
    results = [result(name, {"text": text}) for name, text in texts.items()] + [result("=failed")]
    (tmp_path / "in.jsonl").write_text(lines(asked))
    (tmp_path / "out.jsonl").write_text(lines(results))
    flags = ["--requests", f"{tmp_path}/in.jsonl", "--model", tiny_folder, "--out", str(tmp_path)]
    for _ in range(2):
        assert arguments.main(["score", f"{tmp_path}/out.jsonl", *flags, "--no-book"]) == 0
        said = capsys.readouterr()
        assert "4 traces, 4 not graded, 3 not measured, 2 steps" in said.out
        for notice in ["empty response (id 'empty')", "context of 4096 tokens (id 'long')", "request failed"]:
            assert notice in said.err
        assert "not the one that wrote these traces (writer)" in said.err
    table = pd.read_csv(next(tmp_path.glob("tables/scores/*.csv")))
    assert table["id"].tolist() == [*texts, "'=failed"] and table["mean_energy"].notna().sum() == 1


def test_who_wrote_the_traces(score):
    assert "does not say" in score(MANY[:1]).authorship
    assert score([MANY[0] | {"model": "someone/Tiny-Llama"}]).authorship == ""


def test_a_full_disk_is_one_message_and_loses_nothing(score, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "write failed")

    first = score(MANY, n=4)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(sare.SareError, match=r"Cannot write .*No space left on device"):
            score(MANY)
    assert_same(sare.load_run(first.path), first)
    assert len(score(MANY).traces) == len(MANY)


KILLED = """
import os, signal, sys
import sare_utils as sare
from sare_utils.model import meter
from sare_utils.store.folder import RunFolder
meter.SAVE_SECONDS, append, saved = 0, RunFolder.append, []
def append_then_die(folder, tables):
    append(folder, tables)
    saved.extend(tables["traces"])
    if len(saved) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
RunFolder.append = append_then_die
sare.score(*sys.argv[1:], dtype="float32")
"""


@pytest.mark.slow
def test_scoring_resumes_after_a_kill_a_block_at_a_time(score, tiny_folder, tmp_path, monkeypatch):
    whole = score(MANY, "b.jsonl")
    (tmp_path / "a.jsonl").write_text(lines(MANY))
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path / "a.jsonl", tiny_folder, tmp_path / "out"]
    )
    assert killed.returncode == -9 and find_runs([tmp_path / "out"]) == [whole.path]
    read, blocks = engine.read, []
    monkeypatch.setattr(measurement, "BLOCK", 4)
    monkeypatch.setattr(
        engine, "read", lambda lm, some, *rest: (blocks.append(len(some)), read(lm, some, *rest))
    )
    assert_same(score(MANY), whole)
    assert blocks == [4, 3]


def test_a_template_that_opens_the_thinking_does_not_double_it(lm):
    trace = {"question": "q", "response": "<think>\nhm hm hm\n</think>\n\nIt is five."}
    opened = sare.load_model(tiny.model("llama"), tiny.tokenizer(tiny.TEMPLATE + "<think>\n"))
    plain, other = (sare.measure(model, pd.DataFrame([trace])).steps for model in (lm, opened))
    assert len(plain) == 2 and np.allclose(plain["energy"], other["energy"])


def test_the_viewer_shows_every_step_and_keeps_text_as_text(score):
    text = "Hello there.\nStep 1: <script>alert(1)</script> $x$\nStep 2: ```{raw} html"
    run = score([*MANY, {"id": "odd", "question": "<b>", "response": text}])
    html, own = sare.view(run, "odd", k=2).data, run.steps[run.steps["id"] == "odd"]
    html = re.sub(r"<span style=.*?>(.*?)</span>", r"\1", html, flags=re.DOTALL)  # each token has its own
    assert "<script" not in html and "<b>" not in html and "&lt;script&gt;" in html and "Hello there." in html
    assert html.count("reasoning state ") == html.count("<svg") == 2 and "Not graded" in html
    assert all(f"energy is {energy:.4f}" in html for energy in own["energy"])
    with pytest.raises(sare.SareError, match="no trace 'x'"):
        sare.view(run, "x")


def test_exported_text_never_runs(tmp_path):
    table = pd.DataFrame(
        {"@a": ["=1+1", "x;-2"], "b": [Estimate(-0.5, -1, 0, 1), "none"]}, ["+1", r"[\input{x}%"]
    )
    tables.write_csv(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().splitlines() == [
        ',\'@a,b,"b, low","b, high"',
        "'+1,'=1+1,-0.5,-1.0,0.0",
        r"[\input{x}%,x;'-2,none,undefined,undefined",
    ]
    assert r"{[}\textbackslash{}input\{x\}\% & x;-2 & none \\" in tables.to_latex(table, "", 2)


@pytest.mark.parametrize(
    "name",
    ["csqa_gpt4o_mini", "gsm8k_gpt3", "hotpotqa_r1searcher", "math_qwen25", "mr_gsm8k", "processbench_gsm8k"],
)
def test_real_files_are_scored_as_they_are(real_data, tiny_folder, tmp_path, name):
    file = real_data / f"trajectories/{name}.jsonl"
    given = {row["id"]: row for row in map(json.loads, filter(None, file.read_text().split("\n")))}
    assert sare.load_traces(file)["id"].tolist() == list(given)
    run = sare.score(file, tiny_folder, tmp_path, n=24)
    assert len(run.traces) == 24 and run.steps["energy"].notna().any()
    for trace in run.traces.itertuples():
        row = given[trace.id]
        assert trace.response == row["response"] and row["is_correct"] in (None, trace.correct)
        if "steps" in row:
            assert run.steps["text"][run.steps["id"] == trace.id].tolist() == [
                s.strip() for s in row["steps"]
            ]
