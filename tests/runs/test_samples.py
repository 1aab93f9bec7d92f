"""`--samples`: several traces of each problem in one run."""

import pandas as pd
import pytest

import sare_utils as sare
from sare_utils.model import engine
from sare_utils.runs import completing, ensure, jobs, recording
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.run import find_runs
from tests.support.stored import QUICK, assert_same, command, flags, forbid


@pytest.fixture
def run(lm, tmp_path):
    return lambda out="a", **changes: sare.ensure_run(lm, out=tmp_path / out, **QUICK | {"n": 4} | changes)


@pytest.fixture
def asked(monkeypatch):
    """How many traces each call of the engine was asked for."""
    decode, counts = engine.decode, []
    monkeypatch.setattr(engine, "decode", lambda lm, job: (counts.append(len(job.queue)), decode(lm, job)))
    return counts


def test_a_larger_number_extends_the_run_and_keeps_the_first_sample(run, asked):
    one, three = run(), run(samples=3)
    assert three.path == one.path and asked == [4, 8]
    assert three.traces["sample"].tolist() == [0, 1, 2] * 4 and three.traces["response"].is_unique
    assert_same(three, run("b", samples=3))
    assert_same(run("b"), one)
    assert asked == [4, 8, 12]


def test_load_run_cuts_by_problems_and_by_samples(run):
    run(n=2, samples=3)
    path = run(n=4, samples=2).path
    assert sare.load_run(path).traces["sample"].tolist() == [0, 1, 2, 0, 1, 2, 0, 1, 0, 1]
    cut = sare.load_run(path, 3, 2)
    assert_same(cut, run("b", n=3, samples=2))
    assert set(cut.tokens["id"]) == set(cut.steps["id"]) == set(cut.traces["id"])


@pytest.mark.parametrize("cut", [{"n": 0}, {"n": -1}, {"samples": 0}, {"n": "3"}])
def test_load_run_refuses_a_bad_cut(run, cut):
    with pytest.raises(sare.SareError, match="must be"):
        sare.load_run(run().path, **cut)


def test_an_interrupted_run_carries_on(run, asked, monkeypatch):
    on_trace, seen = recording.Recorder._on_trace, []

    def interrupt(recorder, trace, is_measured):
        on_trace(recorder, trace, is_measured)
        seen.append(trace)
        if len(seen) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(recording.Recorder, "_on_trace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(samples=3, batch_size=2)
    resumed = run(samples=3)
    assert asked == [12, 7] and not resumed.manifest["unfinished"]
    assert_same(resumed, run("b", samples=3))


def test_an_interrupted_extension_leaves_the_first_samples_whole(run):
    whole = run(samples=2)
    folder, lost = RunFolder(whole.path), whole.traces["id"][3]
    folder.put("traces", whole.extra("traces").query("id != @lost"))
    write_json(whole.path / "manifest.json", whole.manifest | {"unfinished": True})
    assert lost.endswith("-1") and sare.load_run(whole.path).traces["sample"].tolist() == [0, 1, 0, 0, 0]


def test_jobs_that_part_a_problems_samples_give_the_same_run(tiny_folder, tmp_path, monkeypatch):
    chosen = QUICK | {"n": 3, "samples": 3}
    expected, settings = sare.ensure_run(tiny_folder, out=tmp_path / "one", **chosen), sare.Settings(**chosen)
    cell = completing.Cell(tiny_folder, ensure._problems("builtin", settings))
    for name, part in zip("ab", jobs.split([cell], 2), strict=True):
        completing.fill_shards(tmp_path / "two", name, part, settings)
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    gathered = sare.ensure_run(tiny_folder, out=tmp_path / "two", **chosen)
    assert_same(gathered, expected)
    assert gathered.tokens["token"].tolist() == expected.tokens["token"].tolist()


def test_a_run_of_samples_is_fitted_and_shared(tiny_folder, tmp_path, capsys):
    asked = ["--model", tiny_folder, "--out", tmp_path / "out", "--no-book", "--folds", 2, "--repeats", 1]
    asked += flags(QUICK | {"n": 20, "samples": 3})
    assert command("run", *asked) == 0
    # Random weights are never right, so some are called so.
    (path,) = find_runs([tmp_path / "out"])
    traces = pd.read_parquet(path / "traces.parquet")
    right = traces.index % 2 == 0
    RunFolder(path).put("traces", traces.assign(parsed=True, correct=right, correct_paper=right))
    assert command("fit", path, "--out", tmp_path / "detector.json") == 0
    assert "fitted on 60 traces" in capsys.readouterr().out
    assert command("run", *asked, "--share", tmp_path / "shared") == 0
    copy = sare.load_run(*find_runs([tmp_path / "shared"]))
    assert copy.traces["sample"].tolist() == [0, 1, 2] * 20
    assert set(copy.extra("scores")["id"]) >= set(copy.traces.query("sample == 0")["id"])
    assert len(sare.load_run(copy.path, 5, 2).traces) == 10
