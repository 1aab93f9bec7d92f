"""`--share`: what a copy holds, and what it may replace."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import sare_utils as sare
from sare_utils.columns import CONFIDENCE_COLUMNS, OUTLIER_COLUMNS
from sare_utils.runs.sharing import share
from sare_utils.store.run import find_runs
from tests.support import tiny
from tests.support.stored import QUICK, command, contents, flags, write_rows


@pytest.fixture
def run_and_share(tiny_folder):
    def run(out, to, **changes):
        asked = ["--model", tiny_folder, "--no-book", *flags(QUICK | changes)]
        return command("run", *asked, "--out", out, "--share", to)

    return run


def test_a_full_run_is_never_replaced(run, run_and_share, tmp_path, capsys):
    whole = run(n=12)
    before = contents(whole.path)
    assert run_and_share(tmp_path / "other", tmp_path / "runs", n=4) == 1
    assert "holds a full run" in capsys.readouterr().err and contents(whole.path) == before
    assert len(sare.load_run(*find_runs([tmp_path / "other"])).traces) == 4
    assert run_and_share(tmp_path, tmp_path / "runs", n=4) == 1
    assert len(sare.load_run(whole.path).traces) == 12


@pytest.mark.parametrize("name", ["traces.parquet", "manifest.json", "notes.txt"])
def test_a_folder_that_we_did_not_write_is_left_and_nothing_is_shared(run, tmp_path, name):
    runs = [run(n=2, seed=1), run(n=2)]
    theirs = tmp_path / "shared" / runs[1].path.parent.name / runs[1].path.name
    theirs.mkdir(parents=True)
    (theirs / name).write_text("mine")
    with pytest.raises(sare.SareError, match="not a shared copy"):
        share(runs, tmp_path / "shared", sare.Analysis())
    assert contents(tmp_path / "shared") == {theirs / name: b"mine"}


def test_our_own_copy_is_replaced_unless_traces_would_be_lost(run_and_share, tmp_path, capsys):
    for n in (3, 6):
        assert run_and_share(tmp_path / "a", tmp_path / "shared", n=n) == 0
        (copy,) = find_runs([tmp_path / "shared"])
        assert len(sare.load_run(copy).traces) == n
        (copy / f"notes-{n}.txt").write_text("mine")
    before = contents(copy)
    assert run_and_share(tmp_path / "b", tmp_path / "shared", n=2) == 1
    assert "traces that this run lacks" in capsys.readouterr().err
    assert contents(copy) == before and (copy / "notes-3.txt").exists()


def everything_in(folder):
    """Its paths, its JSON and its tables' cells, as one text."""
    parts = [str(file.relative_to(folder)) for file in folder.rglob("*")]
    parts += [file.read_text() for file in folder.rglob("*.json")]
    return "\n".join(parts + [pd.read_parquet(file).to_csv() for file in folder.rglob("*.parquet")])


def test_a_copy_names_no_path_or_user(tiny_folder, tmp_path, monkeypatch):
    home = tmp_path / "zuleika"
    shutil.copytree(tiny_folder, home / "m")
    write_rows(home / "q.jsonl", [{"question": f"Secret {n}?", "answer": n} for n in range(3)])
    monkeypatch.chdir(home)
    asked = ["--model", "./m", "--dataset", "q.jsonl", "--no-book", *flags(QUICK)]
    assert command("run", *asked, "--share", tmp_path / "shared") == 0
    moved = tiny.model("llama")
    moved.name_or_path = str(home / "deleted/m2")
    lm = sare.load_model(moved, tiny.tokenizer())
    share([sare.ensure_run(lm, "q.jsonl", **QUICK)], tmp_path / "shared", sare.Analysis())
    text = everything_in(tmp_path / "shared")
    assert "zuleika" not in text and tmp_path.name not in text and "Secret" not in text
    assert [sare.load_run(path).model_title for path in find_runs([tmp_path / "shared"])] == ["m", "m2"]


def test_a_copy_has_the_numbers_and_no_hidden_states(run, tmp_path):
    whole = run()
    share([whole], tmp_path / "shared", sare.Analysis())
    copy = sare.load_run(*find_runs([tmp_path / "shared"]))
    pd.testing.assert_frame_equal(copy.steps, whole.steps)
    pd.testing.assert_frame_equal(copy.traces, whole.traces[copy.traces.columns])
    assert not copy.has_pooled and "gold" not in copy.traces
    with pytest.raises(sare.SareError, match="shared copy, with no questions"):
        sare.add_energies(copy, {"size": lambda states: states.norm()})


def labelled(count, **labels):
    rng = np.random.default_rng(0)
    for n in range(count):
        steps = [f"Secret step with {number} apples." for number in rng.integers(0, 999, 3)]
        yield {"id": f"t{n}", "question": f"Secret {n}?", "steps": steps} | {
            k: f(n) for k, f in labels.items()
        }


def score_and_share(rows, tiny_folder, tmp_path):
    file = write_rows(tmp_path / "labelled.jsonl", rows)
    asked = [
        "--model",
        tiny_folder,
        "--dtype",
        "float32",
        "--folds",
        2,
        "--no-book",
        "--out",
        tmp_path / "out",
    ]
    return command("score", file, *asked, "--share", tmp_path / "shared")


def test_labelled_steps_are_shared_as_numbers_with_every_energy(tiny_folder, tmp_path):
    assert score_and_share(labelled(48, first_error_step=lambda n: n % 4 - 1), tiny_folder, tmp_path) == 0
    (file,) = (tmp_path / "shared").rglob("*.parquet")
    table, run = pd.read_parquet(file), sare.load_run(*find_runs([tmp_path / "out"]))
    assert file.name == "labelled_steps.parquet" and table["wrong"].sum() == 36
    np.testing.assert_allclose(table[list(OUTLIER_COLUMNS)], run.steps[list(OUTLIER_COLUMNS)], rtol=1e-6)
    text = everything_in(tmp_path / "shared")
    assert "Secret" not in text and tiny_folder not in text


def test_a_file_with_no_labels_has_nothing_to_share(tiny_folder, tmp_path, capsys):
    assert score_and_share(labelled(2), tiny_folder, tmp_path) == 1
    assert "first_error_step or step_roles" in capsys.readouterr().err and not (tmp_path / "shared").exists()


def test_steps_roles_are_shared_with_none_of_the_text(real_data, tiny_folder, tmp_path):
    rows = map(json.loads, (real_data / "trajectories/r1_sat_roles.jsonl").read_text().split("\n")[:38])
    rows = sorted(rows, key=lambda row: len(row["response"]))[:3]
    assert score_and_share(rows, tiny_folder, tmp_path) == 0
    (file,) = (tmp_path / "shared").rglob("*.parquet")
    table, run = pd.read_parquet(file), sare.load_run(*find_runs([tmp_path / "out"]))
    assert file.name == "step_roles.parquet"
    assert table["role"].tolist() == [role for row in rows for role in row["step_roles"]]
    assert run.steps["text"].tolist() == [step.strip() for row in rows for step in row["steps"]]
    for name in ("n_tokens", "energy", *OUTLIER_COLUMNS, "depth_profile", "spectrum", *CONFIDENCE_COLUMNS):
        np.testing.assert_allclose(table[name].tolist(), run.steps[name].tolist(), rtol=1e-6)
    assert {name for name in table if isinstance(table[name][0], str)} == {"id", "problem_id", "role"}
