"""`add_energies`, a run's tokens, and a model that the user loaded."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sare_utils as sare
from sare_utils.columns import OUTLIER_COLUMNS, TOKEN_COLUMNS
from sare_utils.inputs import hub
from sare_utils.model import engine, meter
from sare_utils.store.folder import RunFolder
from tests.support import tiny
from tests.support.stored import QUICK, assert_same, forbid, write_rows


def cosine(states):
    return (1 - torch.cosine_similarity(states[:-1], states[1:], dim=-1)).mean(1).sum()


def measured(lm, run, **options):
    return sare.measure(lm, run.traces.filter(["id", "prompt", "response", "token_ids"]), **options)


@pytest.fixture
def run(lm, tmp_path):
    return lambda **changes: sare.ensure_run(lm, out=tmp_path, **QUICK | changes)


def as_format_1(run):
    folder = RunFolder(run.path)
    folder.put("steps", folder.table("steps").drop_columns(list(OUTLIER_COLUMNS)))
    folder.put("pooled", folder.table("pooled").drop_columns("last_state"))
    folder.put("traces", folder.table("traces").drop_columns(["sample", "grader"]))
    folder.file("tokens").unlink()
    return sare.load_run(run.path)


@pytest.mark.parametrize(("name", "engine_name"), [("llama", "fast"), ("lfm2", "stock")])
def test_an_added_energy_is_what_measure_gives_and_nothing_else_moves(
    tmp_path, monkeypatch, name, engine_name
):
    folder = tiny.save(name, tmp_path / name)
    before, lm = sare.ensure_run(folder, out=tmp_path, **QUICK), sare.load_model(folder, dtype="float32")
    assert engine.engine_name(lm).startswith(engine_name)
    forbid(monkeypatch, "sare_utils.model.engine.decode")
    after = sare.add_energies(before, {"cosine": cosine})
    expected = measured(lm, before, energies={"cosine": cosine}).steps["cosine"]
    np.testing.assert_allclose(after.steps["cosine"], expected, rtol=1e-4)
    pd.testing.assert_frame_equal(after.steps.drop(columns="cosine"), before.steps)
    pd.testing.assert_frame_equal(sare.load_run(before.path).steps, after.steps)
    pd.testing.assert_frame_equal(sare.load_run(before.path).traces, before.traces)


def test_an_energy_is_computed_afresh_and_others_are_kept(run, lm):
    first = sare.add_energies(run(), {"a": lambda _: 1, "b": lambda _: 2}, lm=lm)
    again = sare.add_energies(first, {"a": lambda _: 3}, lm=lm)
    assert set(again.steps["a"]) == {3} and set(again.steps["b"]) == {2}


def test_a_redefined_energy_is_never_mixed_with_its_old_values(run, lm):
    whole = sare.add_energies(run(), {"a": lambda _: 1}, lm=lm)
    assert set(sare.add_energies(run(n=3), {"a": lambda _: 2}, lm=lm).steps["a"]) == {2}
    assert "a" not in sare.load_run(whole.path).steps


def test_a_run_of_format_1_gains_the_new_energies_and_its_tokens(run, lm, monkeypatch):
    new = run()
    tokens, pooled, old = new.tokens, new.pooled, as_format_1(new)
    with pytest.raises(sare.SareError, match="add_energies"):
        _ = old.tokens
    added = sare.add_energies(old, lm=lm)
    pd.testing.assert_frame_equal(added.steps[new.steps.columns], new.steps, rtol=1e-4)
    pd.testing.assert_frame_equal(added.tokens, tokens, atol=1e-4)
    assert added.pooled["last_state"].notna().sum() == pooled["last_state"].notna().sum()
    forbid(monkeypatch, "sare_utils.model.engine.read")
    assert sare.add_energies(added, lm=lm).steps.equals(added.steps)


@pytest.mark.parametrize("is_old", [False, True])
def test_after_an_extension_no_energy_covers_only_some_traces(run, lm, is_old):
    if is_old:
        as_format_1(run(n=3))
    else:
        sare.add_energies(run(n=3), {"cosine": cosine}, lm=lm)
    larger, name = run(samples=2), "energy_unit" if is_old else "cosine"
    assert name not in larger.steps and larger.traces["sample"].tolist() == [0, 1] * 6
    if is_old:
        with pytest.raises(sare.SareError, match="add_energies"):
            _ = larger.tokens
    else:
        assert name in run(n=3).steps
    completed = sare.add_energies(larger, None if is_old else {name: cosine}, lm=lm)
    assert completed.steps[name].notna().all() and set(completed.tokens["id"]) == set(larger.traces["id"])


@pytest.mark.parametrize("had_it", [False, True])
def test_an_interrupted_reading_leaves_no_half_of_a_column(run, lm, monkeypatch, had_it):
    before, calls = run(), []
    if had_it:
        sare.add_energies(before, {"own": lambda _: 1}, lm=lm)

    def interrupt(states):
        calls.append(1)
        if len(calls) == len(before.steps):
            raise KeyboardInterrupt
        return 2

    monkeypatch.setattr(meter.Meter, "is_full", True)
    with pytest.raises(KeyboardInterrupt):
        sare.add_energies(before, {"own": interrupt}, lm=lm)
    pd.testing.assert_frame_equal(sare.load_run(before.path).steps, before.steps)
    assert set(sare.add_energies(before, {"own": lambda _: 2}, lm=lm).steps["own"]) == {2}


def test_a_slow_reading_that_is_cut_short_carries_on_where_it_stopped(run, lm, monkeypatch):
    whole = run()
    tokens, old, add, read = whole.tokens, as_format_1(whole), meter.Meter.add, []

    def add_until_the_fourth(self, trace, *rest):
        read.append(trace["id"])
        if len(read) == 4:
            raise KeyboardInterrupt
        add(self, trace, *rest)

    monkeypatch.setattr(meter, "SAVE_SECONDS", 0)
    monkeypatch.setattr(meter.Meter, "add", add_until_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        sare.add_energies(old, lm=lm)
    resumed = sare.add_energies(old, lm=lm)
    assert len(read[4:]) == len(whole.traces) - 3 and set(read[:3]).isdisjoint(read[4:])
    pd.testing.assert_frame_equal(resumed.tokens, tokens, atol=1e-4)


def test_a_scored_runs_supplied_steps_keep_their_bounds(lm, tmp_path):
    rows = [{"question": "2 + 3?", "steps": ["Add the two.", "So", "It is five, of course."]}]
    before = sare.score(write_rows(tmp_path / "a.jsonl", rows), lm, tmp_path)
    after = sare.add_energies(before, {"length": lambda states: states.shape[1]}, lm=lm)
    assert after.steps["text"].tolist() == rows[0]["steps"]
    assert after.steps["length"].tolist() == after.steps["n_tokens"].tolist()


def test_a_stored_runs_tokens_are_what_measure_gives_in_the_runs_order(run, lm):
    stored = run(n=12, max_new_tokens=48, batch_size=5)
    tokens = stored.tokens
    assert tuple(tokens) == TOKEN_COLUMNS
    pd.testing.assert_frame_equal(tokens, measured(lm, stored, tokens=True).tokens, atol=1e-4)
    shares = (
        tokens.groupby(["id", "step"], sort=False)["energy_share"].sum().drop(0, level=1, errors="ignore")
    )
    np.testing.assert_allclose(shares, stored.steps["energy"], rtol=1e-4)


def test_another_model_cannot_add_to_a_run(run):
    other = sare.load_model(tiny.model("llama", initializer_range=0.1), tiny.tokenizer())
    with pytest.raises(sare.SareError, match="not the model that measured"):
        sare.add_energies(run(), {"cosine": cosine}, lm=other)
    with pytest.raises(sare.SareError, match="Pass that as lm"):
        sare.add_energies(run(), {"cosine": cosine})


def test_a_loaded_folder_and_its_name_share_a_run(tiny_folder, tmp_path, monkeypatch):
    lm = sare.load_model(tiny_folder, dtype="float32")
    file = write_rows(tmp_path / "a.jsonl", [{"question": "2 + 3?", "response": "It is five, of course."}])
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    assert_same(
        sare.ensure_run(lm, out=tmp_path, **QUICK), sare.ensure_run(tiny_folder, out=tmp_path, **QUICK)
    )
    assert sare.score(file, lm, tmp_path).path == sare.score(file, tiny_folder, tmp_path).path


@pytest.mark.parametrize(
    ("settings", "cause"), [({"dtype": "bfloat16"}, "never changed"), ({"jobs": 2}, "Each job loads")]
)
def test_a_loaded_model_is_used_as_it_is(run, settings, cause):
    with pytest.raises(sare.SareError, match=cause):
        run(**settings)


def test_a_model_changed_in_memory_never_passes_for_the_hubs(tiny_folder, tmp_path, monkeypatch):
    model, runs = tiny.model("llama"), []
    model.name_or_path = "owner/tiny"
    for _ in range(2):
        model.model.norm.weight.data += 0.5
        runs.append(sare.ensure_run(sare.load_model(model, tiny.tokenizer()), out=tmp_path, **QUICK))
    monkeypatch.setattr(hub, "local_copy", lambda *_: Path(tiny_folder))
    runs.append(sare.ensure_run("owner/tiny", out=tmp_path, **QUICK))
    assert len({run.path for run in runs}) == 3 and {run.model for run in runs} == {"owner/tiny"}
