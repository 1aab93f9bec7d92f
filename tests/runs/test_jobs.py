"""Runs split among processes: locally, on a real one-node Slurm, and by accident."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sare_utils as sare
from sare_utils.cli import arguments
from sare_utils.locations import SOURCES
from sare_utils.runs import completing, ensure, jobs, launching
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import find_runs
from tests.inputs.test_traces import lines
from tests.support.stored import QUICK, assert_same, flags, forbid


def start(*arguments):
    command = [sys.executable, "-m", "sare_utils", "run", "--no-book", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def assert_whole(out, expected):
    """Equal to one process's runs, with each row stored once."""
    for run in expected:
        found = sare.load_run(out / run.path.relative_to(run.path.parents[2]))
        assert_same(found, run)
        assert not found.manifest["unfinished"] and found.manifest["templates"] == run.manifest["templates"]
        assert {file.name for file in found.path.iterdir()} == {file.name for file in run.path.iterdir()}
        for table in run.path.glob("*.parquet"):
            assert len(pd.read_parquet(found.path / table.name)) == len(pd.read_parquet(table))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 40))
def test_a_split_is_even_and_gives_each_problem_to_one_job(sizes, count):
    cells = [
        completing.Cell(str(at), completing.Sample(pd.DataFrame({"row": range(size)}), {}))
        for at, size in enumerate(sizes)
    ]
    parts = [
        [(c.model, row) for c in part for row in c.sample.rows["row"]] for part in jobs.split(cells, count)
    ]
    assert [each for part in parts for each in part] == [
        (str(at), r) for at, n in enumerate(sizes) for r in range(n)
    ]
    assert len(parts) == min(count, sum(sizes)) and max(map(len, parts)) - min(map(len, parts)) <= 1


def batch_script(tmp_path, **options):
    """As submitit writes it."""
    import submitit

    parameters = launching._slurm_parameters(sare.Settings(slurm=options))
    return submitit.slurm.slurm._make_sbatch_string("work", tmp_path, **parameters).splitlines()


@pytest.mark.parametrize(
    ("given", "default"),
    [("cpus-per-gpu", "cpus-per-task"), ("mem-per-cpu", "mem"), ("gres", "gpus-per-node")],
)
def test_no_default_is_written_beside_an_option_that_excludes_it(tmp_path, given, default):
    assert any(f"--{default}=" in line for line in batch_script(tmp_path))
    script = batch_script(tmp_path, **{given: "8"})
    assert f"#SBATCH --{given}=8" in script and not any(f"--{default}=" in line for line in script)


@pytest.mark.parametrize(("options", "cores"), [({}, 4), ({"cpus-per-task": "16"}, 16)])
def test_srun_is_given_the_cores_that_sbatch_was(tmp_path, options, cores):
    script = batch_script(tmp_path, **options)
    (srun,) = [line.split() for line in script if line.startswith("srun ")]
    assert f"#SBATCH --cpus-per-task={cores}" in script and f"--cpus-per-task={cores}" in srun


def test_each_local_job_gets_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    places = launching.environments(sare.Settings(jobs=8), 18)
    assert [place["CUDA_VISIBLE_DEVICES"] for place in places] == ["5", "7"]


@pytest.mark.slow
def test_local_jobs_extend_a_run_as_one_process_would(tiny_folder, tmp_path, monkeypatch):
    larger = QUICK | {"n": 11, "samples": 2}
    expected = sare.ensure_run(tiny_folder, out=tmp_path / "one", **larger)
    sare.ensure_run(tiny_folder, out=tmp_path / "two", **QUICK | {"n": 3})
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    sare.ensure_run(tiny_folder, out=tmp_path / "two", jobs=2, **larger)
    assert_whole(tmp_path / "two", [expected])
    assert not list(tmp_path.rglob("*.pkl"))
    forbid(monkeypatch, "sare_utils.runs.launching.run_jobs")
    sare.ensure_run(tiny_folder, out=tmp_path / "two", jobs=2, **larger)


@pytest.mark.slow
def test_a_jobs_error_reaches_the_command(tiny_folder, tmp_path):
    with pytest.raises(sare.SareError, match=r"(?s)16 problems are left.*--allow-truncation.*log"):
        sare.ensure_run(tiny_folder, out=tmp_path, jobs=1, **QUICK | {"n": 16, "retries": 1})


def test_a_plain_run_takes_up_shards_but_waits_for_a_live_one(tiny_folder, tmp_path, monkeypatch):
    expected, settings = sare.ensure_run(tiny_folder, out=tmp_path / "one", **QUICK), sare.Settings(**QUICK)
    cell, out = completing.Cell(tiny_folder, ensure._problems("builtin", settings)), tmp_path / "two"
    for name, part in zip("ab", jobs.split([cell], 2), strict=True):
        completing.fill_shards(out, name, part, settings)
    with pytest.raises(sare.SareError, match="no finished run"):
        find_runs([out])
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    with (
        RunFolder(next(out.rglob("shards/b"))).writing(),
        pytest.raises(sare.SareError, match="Jobs of"),
    ):
        sare.ensure_run(tiny_folder, out=out, **QUICK)
    sare.ensure_run(tiny_folder, out=out, **QUICK)
    assert_whole(out, [expected])


@pytest.mark.slow
def test_two_commands_at_once_and_a_dead_ones_lock_leave_a_whole_run(tiny_folder, tmp_path):
    settings = QUICK | {"n": 200, "batch_size": 1}
    both = [start("--model", tiny_folder, "--out", tmp_path / "two", *flags(settings)) for _ in range(2)]
    refused = wait_for(lambda: [command for command in both if command.poll() is not None])[0]
    assert "Another process is writing" in refused.communicate()[0]
    wait_for(lambda: list(tmp_path.glob("two/runs/*/*/parts/part-*/traces.parquet")))
    for command in both:
        command.kill()
        command.wait()
    assert list(tmp_path.glob("two/runs/*/*/.lock"))
    sare.ensure_run(tiny_folder, out=tmp_path / "two", **QUICK | {"n": 200})
    assert_whole(tmp_path / "two", [sare.ensure_run(tiny_folder, out=tmp_path / "one", **QUICK | {"n": 200})])


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    if not shutil.which("sbatch") or not shutil.which("mungekey", path="/usr/sbin") or os.geteuid():
        pytest.skip("needs slurm-wlm and munge, and root to start them")
    folder = tmp_path_factory.mktemp("slurm")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (folder / "log").open("w") as log:
        daemons = subprocess.Popen(
            ["bash", SOURCES / "tests/support/slurm.sh", folder, str(port)], stderr=log
        )
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

    def is_up():
        assert daemons.poll() is None, (folder / "log").read_text()
        return (folder / "slurmd.pid").exists() and "idle" in subprocess.getoutput("sinfo")

    try:
        wait_for(is_up)
        yield
    finally:
        daemons.terminate()
        daemons.wait()


@pytest.mark.slow
def test_four_slurm_jobs_equal_one_process_though_one_is_cancelled_and_one_preempted(
    slurm, tiny_folder, tmp_path, capsys
):
    (tmp_path / "mine.jsonl").write_text(lines([{"question": f"Halve {n}.", "answer": n} for n in range(8)]))
    datasets, settings = ["builtin", str(tmp_path / "mine.jsonl")], QUICK | {"n": 480}
    expected, out = sare.ensure_runs([tiny_folder], datasets, tmp_path / "one", **settings), tmp_path / "four"
    asked = ["--model", tiny_folder, "--dataset", datasets[0], "--dataset", datasets[1], "--out", str(out)]
    asked += [
        *flags(settings),
        "--device",
        "cpu",
        "--batch-size",
        "1",
        "--slurm",
        "cpus-per-task=1",
        "mem=4G",
    ]

    assert (
        arguments.main(["run", *asked, "partition=nowhere"]) == 1
        and "invalid partition" in capsys.readouterr().err
    )
    command = start(*asked, "--jobs", "4")
    wait_for(
        lambda: (
            len({file.parents[2] for file in out.glob("runs/*/*/shards/*/parts/part-*/traces.parquet")}) == 4
        )
    )
    array = subprocess.getoutput("squeue -h -o %F").split()[0]
    subprocess.run(["scancel", f"{array}_0"], check=True)
    subprocess.run(["scancel", "--signal=USR2", f"{array}_1"], check=True)  # as Slurm warns of pre-emption
    said = command.communicate()[0]
    assert command.returncode == 1 and said.count("It was stopped") == 1, said
    assert "Requeued" in next(out.glob(f"jobs/*/{array}_1_0_log.out")).read_text()
    left = 480 - len(pd.read_parquet(next(out.glob("runs/*/builtin-*/traces.parquet"))))
    assert 0 < left < 122 and f"{left} problems are left" in said

    again = start(*asked)
    assert again.communicate()[0] and again.returncode == 0
    assert sum(f"Running {left} of builtin" in log.read_text() for log in out.glob("jobs/*/*.out")) >= 1
    assert_whole(out, expected)
    assert (
        len(json.loads((next(out.glob("runs/*/builtin-*")) / "manifest.json").read_text())["computed_on"])
        == 1
    )
