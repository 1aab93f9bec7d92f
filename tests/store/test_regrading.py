"""Verdicts follow the present grader. An older one is played by editing what it would have stored."""

import pandas as pd
import pyarrow as pa
import pytest

import sare_utils as sare
from sare_utils.runs.sharing import share
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import find_runs, load_runs
from sare_utils.text import verdicts
from tests.support.stored import QUICK, contents, forbid, write_rows

VERDICTS = ["parsed", "answer", "correct", "correct_paper"]


def rewrite(path, without=(), **columns):
    folder = RunFolder(path)
    rows = [
        {name: cell for name, cell in row.items() if name not in without} | columns
        for row in folder.rows("traces")
    ]
    folder.put("traces", pa.Table.from_pylist(rows))


def as_a_lenient_grader_left_it(path, grader="older"):
    stamp = {"grader": grader} if grader else {}
    rewrite(path, ["grader"], parsed=True, answer="1", correct=True, correct_paper=True, **stamp)


@pytest.fixture
def run(lm, tmp_path):
    return lambda **changes: sare.ensure_run(lm, out=tmp_path, **QUICK | changes)


@pytest.mark.parametrize("grader", ["older", None])
def test_an_extended_run_holds_no_old_verdict(run, grader):
    as_a_lenient_grader_left_it(run(n=3).path, grader)
    larger = run(n=6)
    assert larger.traces["correct"].tolist() == [False] * 6
    assert not pd.read_parquet(larger.path / "traces.parquet")["correct"].any()


def test_traces_that_another_step_mode_reuses_are_graded_again(run):
    as_a_lenient_grader_left_it(run().path, None)
    assert not run(steps="paragraphs").traces["correct"].any()


def test_reading_grades_again_and_writes_nothing(run):
    first = run()
    as_a_lenient_grader_left_it(first.path)
    before = contents(first.path)
    pd.testing.assert_frame_equal(sare.load_run(first.path).traces, first.traces)
    assert contents(first.path) == before


def test_grading_again_is_done_once(run, tmp_path, monkeypatch):
    first = run()
    as_a_lenient_grader_left_it(first.path)
    load_runs([tmp_path])
    forbid(monkeypatch, "sare_utils.text.verdicts.judge")
    assert sare.load_run(first.path).traces[VERDICTS].equals(first.traces[VERDICTS])
    assert run().traces[VERDICTS].equals(first.traces[VERDICTS])


def test_a_run_that_is_being_written_is_read_and_shared_with_present_verdicts(run, tmp_path):
    as_a_lenient_grader_left_it(path := run().path)
    with RunFolder(path).writing():
        share(load_runs([path]), tmp_path / "shared", sare.Analysis())
    assert pd.read_parquet(path / "traces.parquet")["correct"].all()
    assert not sare.load_run(*find_runs([tmp_path / "shared"])).traces["correct"].any()


def test_a_shared_copy_keeps_its_verdicts_until_its_golds_are_restored(run, lm, tmp_path):
    share([run()], tmp_path / "copy/runs", sare.Analysis())
    as_a_lenient_grader_left_it(*find_runs([tmp_path / "copy"]))
    assert load_runs([tmp_path / "copy"])[0].traces["correct"].all()
    assert not sare.ensure_run(lm, out=tmp_path / "copy", **QUICK).traces["correct"].any()


def test_resampled_answers_follow_the_golds(run):
    first = run(n=1)
    (trace,) = first.traces.to_dict("records")
    answers = {"answer": [trace["gold"], "-1", ""], "correct": [False, True, True]}
    RunFolder(first.path).put("resampling", pd.DataFrame(answers | {"problem_id": trace["problem_id"]}))
    assert first.extra("resampling")["correct"].tolist() == [True, False, False]


def test_the_stamp_changes_with_the_graders_code(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "__file__", str(tmp_path / "verdicts.py"))
    stamps = set()
    for code in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "answers.py").write_text(code)
        stamps.add(verdicts.grader_stamp.__wrapped__())
    assert len(stamps) == 2


@pytest.fixture
def scored(lm, tmp_path):
    """Right answers all. The file calls the second wrong, and the third right."""
    rows = [{"question": f"{n} + 0?", "gold": n, "response": f"The final answer is: {n}"} for n in range(3)]
    rows[1]["is_correct"], rows[2]["is_correct"] = False, True
    return sare.score(write_rows(tmp_path / "a.jsonl", rows), lm, tmp_path).path


def test_a_scored_files_own_verdict_stands(scored):
    traces = pd.read_parquet(scored / "traces.parquet").assign(grader="older")
    traces.loc[traces["row"] == 0, ["correct", "correct_paper"]] = False
    RunFolder(scored).put("traces", traces)
    assert sare.load_run(scored).traces["correct"].tolist() == [True, False, True]


def test_a_harness_that_matched_nothing_is_overruled(scored):
    rewrite(scored, grader="older", from_harness=True, given_correct=False, correct=False)
    assert sare.load_run(scored).traces["correct"].all()


@pytest.mark.parametrize("parsed", [True, False])
def test_of_format_1_only_verdicts_that_were_surely_ours_change(scored, parsed):
    rewrite(scored, ["grader", "given_correct", "from_harness", "prompt_given"], correct=False, parsed=parsed)
    assert sare.load_run(scored).traces["correct"].tolist() == [not parsed] * 3
