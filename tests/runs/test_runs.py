"""Stored runs: reuse, extension, and recovery from a kill."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sare_utils as sare
from sare_utils.locations import SOURCES
from sare_utils.model import engine
from sare_utils.runs.selection import thinks
from sare_utils.runs.sharing import share
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.run import find_runs
from tests.support import tiny
from tests.support.stored import QUICK, assert_same, forbid

DECODE = engine.decode


def test_a_second_run_loads_no_model_and_adopts_the_dtype(run, monkeypatch):
    first = run()
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    assert_same(run(dtype=None), first)
    assert run(n=4).traces["id"].tolist() == first.traces["id"][:4].tolist()


def test_a_larger_n_generates_only_the_new_traces(run, tiny_folder, tmp_path, monkeypatch):
    whole, small = sare.ensure_run(tiny_folder, out=tmp_path / "other", **QUICK | {"n": 9}), run()
    decode, asked = engine.decode, []
    monkeypatch.setattr(engine, "decode", lambda lm, job: (asked.append(len(job.queue)), decode(lm, job)))
    larger = run(n=9)
    assert larger.path == small.path and asked == [3]
    assert_same(larger, whole)


def test_other_settings_make_other_folders(run):
    changes = [
        {},
        {"seed": 1},
        {"temperature": 1},
        {"top_p": 0.5},
        {"dtype": "bfloat16"},
        {"prompt": "{question}"},
    ]
    assert len({run(n=1, **change).path for change in changes}) == len(changes)
    assert run(n=1, temperature=1.0, batch_size=1).path == run(n=1, temperature=1).path


def test_new_weights_or_questions_never_reuse_a_run(tmp_path):
    folder, file = tiny.save("llama", tmp_path / "model"), tmp_path / "q.csv"
    file.write_text("question,answer\nOne?,1\n")
    paths = [sare.ensure_run(folder, str(file), tmp_path, **QUICK).path]
    file.write_text("question,answer\nOne?,2\n")
    paths.append(sare.ensure_run(folder, str(file), tmp_path, **QUICK).path)
    tiny.save("llama", folder, initializer_range=0.1)
    assert sare.ensure_run(folder, str(file), tmp_path, **QUICK).path not in paths and paths[0] != paths[1]


def test_new_measure_settings_reuse_the_traces(run, monkeypatch):
    first = run()
    forbid(monkeypatch, "sare_utils.model.engine.decode")
    other = run(steps="headers")
    assert other.path != first.path and other.traces["response"].equals(first.traces["response"])
    assert other.steps.empty and set(other.traces["unmeasured"]) == {"no steps"}
    assert_same(run(), first)


def test_a_run_without_its_questions_opens_and_is_restored(run, monkeypatch):
    first = run()
    pooled = first.pooled
    assert not {"question", "prompt", "gold"} & set(pd.read_parquet(first.path / "traces.parquet"))
    for table in ("problems", "pooled"):
        (first.path / f"{table}.parquet").unlink()
    assert "question" not in sare.load_run(first.path).traces
    forbid(monkeypatch, "sare_utils.model.engine.decode")
    restored = run()
    assert restored.traces["prompt"].equals(first.traces["prompt"]) and len(restored.pooled) == len(pooled)
    assert restored.steps["energy"].equals(first.steps["energy"])


def test_a_shared_copy_is_restored_and_extended(run, tiny_folder, tmp_path):
    share([run()], tmp_path / "copy/runs", sare.Analysis())
    assert_same(sare.ensure_run(tiny_folder, out=tmp_path / "copy", **QUICK | {"n": 8}), run(n=8))


def test_questions_without_answers_need_a_kind_and_are_not_graded(run, tmp_path):
    (tmp_path / "q.csv").write_text("Ask\nWhy?\n")
    asked = {"dataset": str(tmp_path / "q.csv"), "columns": {"question": "ask"}}
    with pytest.raises(sare.SareError, match="named gold"):
        run(**asked)
    assert run(**asked, kind="text").traces[["kind", "correct"]].to_numpy().tolist() == [["text", None]]


def test_a_run_and_a_detector_of_format_1_still_open():
    folder = SOURCES / "tests/support/format_1"
    stored = sare.load_run(folder / "run")
    assert (len(stored.traces), len(stored.steps), len(stored.pooled)) == (4, 8, 24)
    chances = sare.load_detector(folder / "detector.json").p_wrong(stored)
    np.testing.assert_allclose(chances, stored.traces["p_wrong"], rtol=1e-6)


@pytest.mark.parametrize("name", ["manifest.json", "traces.parquet", "steps.parquet", "pooled.parquet"])
def test_a_damaged_run_names_the_file(tmp_path, name):
    file = shutil.copytree(SOURCES / "tests/support/format_1/run", tmp_path / "run") / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(sare.SareError, match=f"(?i)cannot read .*{name}"):
        len(sare.load_run(file.parent).pooled)


KILLED = """
import json, os, signal, sys
import sare_utils as sare
from sare_utils.model import meter
from sare_utils.store.folder import RunFolder
meter.SAVE_SECONDS, append, saved = 0, RunFolder.append, []
def append_then_die(folder, tables):
    append(folder, tables)
    saved.extend(tables.get(sys.argv[4], []))
    if len(saved) >= 3:
        os.kill(os.getpid(), signal.SIGKILL)
RunFolder.append = append_then_die
sare.ensure_run(sys.argv[1], out=sys.argv[2], **json.loads(sys.argv[3]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "table", "left"), [("llama", "traces", 5), ("lfm2", "pending", 5), ("lfm2", "traces", 0)]
)
def test_after_a_kill_no_trace_is_lost_or_doubled(tmp_path, monkeypatch, name, table, left):
    folder, settings = tiny.save(name, tmp_path / name), QUICK | {"n": 8, "batch_size": 2}
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, folder, tmp_path / "a", json.dumps(settings), table]
    )
    assert killed.returncode == -9
    whole = sare.ensure_run(folder, out=tmp_path / "b", **settings)
    decode, asked = engine.decode, []
    monkeypatch.setattr(engine, "decode", lambda lm, job: (asked.append(len(job.queue)), decode(lm, job)))
    resumed = sare.ensure_run(folder, out=tmp_path / "a", **settings)
    assert sum(asked) == left
    assert_same(resumed, whole)
    assert len(pd.read_parquet(resumed.path / "steps.parquet")) == len(whole.steps)
    assert {file.name for file in resumed.path.iterdir()} == {file.name for file in whole.path.iterdir()}


def attempts_written(monkeypatch, stop_after=None):
    """Gathers each attempt that the engine finishes. It is interrupted after so many."""
    written = []

    def decode(lm, job):
        def on_finish(request, *rest, finish=job.on_finish):
            written.append((request.row, request.attempt))
            finish(request, *rest)
            if len(written) == stop_after:
                raise KeyboardInterrupt

        DECODE(lm, replace(job, on_finish=on_finish))

    monkeypatch.setattr(engine, "decode", decode)
    return written


@pytest.mark.parametrize("stop_after", [2, 7])
def test_a_resumed_run_repeats_no_failed_attempt(run, tiny_folder, tmp_path, monkeypatch, stop_after):
    settings = {"n": 3, "retries": 3}  # random weights give no final answer
    whole = sare.ensure_run(tiny_folder, out=tmp_path / "other", **QUICK | settings)
    before = attempts_written(monkeypatch, stop_after)
    with pytest.raises(KeyboardInterrupt):
        run(**settings)
    after = attempts_written(monkeypatch)
    resumed = run(**settings)
    assert sorted(before + after) == [(row, attempt) for row in range(3) for attempt in (1, 2, 3, 4)]
    assert_same(resumed, whole)
    assert not (resumed.path / "failed_attempts.parquet").exists()


def test_repeating_a_mostly_truncated_run_is_refused_at_once(run, monkeypatch):
    settings = {"n": 8, "retries": 1}
    with pytest.raises(sare.SareError, match="5 of the first 8"):
        run(**settings)
    written = attempts_written(monkeypatch)
    with pytest.raises(sare.SareError, match="5 of the first 8"):
        run(**settings)
    assert not written
    assert (run(**settings, allow_truncation=True).traces["attempts"] == 2).all()


def test_a_merge_that_was_cut_short_can_be_repeated(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.append(
        {"traces": [{"id": "a", "ids": []}], "steps": [{"id": "a", "step": 1}, {"id": "a", "step": 2}]}
    )
    folder.append({"traces": [{"id": "b", "ids": [1]}]})
    shutil.copytree(folder.parts, tmp_path / "copy")
    folder.merge()
    shutil.copytree(tmp_path / "copy", folder.parts)
    folder.merge()
    assert (
        folder.rows("traces") == [{"id": "a", "ids": []}, {"id": "b", "ids": [1]}]
        and len(folder.rows("steps")) == 2
    )


def test_two_writers_cannot_share_a_run(run):
    with RunFolder(run().path).writing(), pytest.raises(sare.SareError, match="Another process"):
        run(n=7)


def test_a_newer_format_or_an_unknown_setting_is_refused(run):
    with pytest.raises(sare.SareError, match="Unknown setting temprature"):
        run(temprature=1)
    path = run().path
    (path / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(sare.SareError, match="format 99"):
        sare.load_run(path)


def test_reading_a_run_and_the_help_load_neither_torch_nor_transformers(run):
    code = (
        "import sys, sare_utils as sare, sare_utils.cli.arguments as cli; cli._parser().format_help();"
        "assert 'pandas' not in sys.modules; sare.load_run(sys.argv[1]);"
        "sare.detect; sare.Page;"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, run().path]).returncode == 0


def test_an_interrupted_run_is_read_up_to_its_first_gap(run):
    whole = run()
    stored = pd.read_parquet(whole.path / "traces.parquet")
    stored[stored["id"] != whole.traces["id"][3]].to_parquet(whole.path / "traces.parquet", index=False)
    assert not whole.manifest["unfinished"]
    write_json(whole.path / "manifest.json", whole.manifest | {"unfinished": True})
    assert sare.load_run(whole.path).traces["id"].tolist() == whole.traces["id"][:3].tolist()
    assert_same(run(), whole)


@pytest.mark.parametrize("folder", find_runs([SOURCES / "data"]), ids=lambda folder: folder.name)
def test_a_recorded_run_opens_whole_and_holds_no_benchmark_text(folder):
    recorded = sare.load_run(folder)
    sizes = {("SmolLM3-3B", name): 400 for name in ("math", "hotpotqa", "strategyqa", "csqa", "musique")}
    sizes["SmolLM2-1.7B-Instruct", "strategyqa"] = 687
    size = sizes.get((recorded.model_title, recorded.dataset), 800)
    assert len(recorded.traces) == (32 if thinks(recorded) else size)
    assert recorded.traces["n_steps"].sum() == len(recorded.steps)
    assert not {"question", "prompt", "gold"} & set(recorded.traces)
    assert {file.name for file in folder.iterdir()}.isdisjoint({"problems.parquet", "pooled.parquet"})
