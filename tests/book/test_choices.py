"""Which runs and method a chapter's parameters choose, and what its page replaces."""

import json
import shutil

import matplotlib
import pandas as pd
import pytest

import sare_utils as sare
from sare_utils.book import page, reports
from sare_utils.locations import RECORDED
from sare_utils.runs import selection
from sare_utils.store.run import load_runs
from tests.inputs.test_traces import lines
from tests.runs.test_runs import forbid
from tests.support.chapters import real_run

QUICK = {"max_new_tokens": 12, "retries": 0, "dtype": "float32"}


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    said = []
    monkeypatch.setattr(page, "display", lambda output: said.append(output.data))
    with matplotlib.rc_context():
        yield said


def questions(file, word):
    file.parent.mkdir(exist_ok=True)
    file.write_text(lines([{"question": f"{word} {n}?", "answer": n} for n in range(3)]))
    return str(file)


@pytest.fixture
def own(tiny_folder, tmp_path):
    """A run that the first chapter was asked for."""
    asked = {"model": tiny_folder, "datasets": questions(tmp_path / "v1/q.jsonl", "First"), **QUICK}
    (run,) = sare.Choices({"out": tmp_path, **asked}, leads=True).runs
    return run


def paths(choices):
    return [run.path for run in choices.runs]


def test_a_chapter_with_no_parameters_reads_the_last_runs_and_the_first_does_not_forget_them(
    own, tmp_path, monkeypatch
):
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    for leads in (False, True, False):
        assert paths(sare.Choices({"out": tmp_path, "model": None}, leads)) == [own.path]
    assert all(run.is_recorded for run in sare.Choices({"out": tmp_path, "stored": "recorded"}).runs)


def test_a_file_is_not_taken_for_another_of_the_same_name(own, tmp_path, monkeypatch):
    questions(tmp_path / "v2/q.jsonl", "Second")
    monkeypatch.chdir(tmp_path / "v2")
    (run,) = sare.Choices({"out": tmp_path, "datasets": "q.jsonl"}).runs
    assert run.model == own.model and run.traces["question"].str.startswith("Second").all()


def test_no_model_loads_unless_the_chapters_own_parameters_ask_for_one(own, tmp_path, monkeypatch, shown):
    monkeypatch.setattr(selection, "compute", lambda *_: pytest.fail("it began to generate"))
    for asked in ({"steps": "lines"}, {"datasets": real_run().dataset, "temperature": 0.1}):
        with pytest.raises(sare.SareError, match="also set model"):
            sare.Choices({"out": tmp_path / "fresh", **asked})
    shutil.rmtree(own.path)
    sare.Page("03_states", sare.Choices({"out": tmp_path}))
    assert "Computed from recorded runs" in shown[0] and "have since been deleted" in shown[1]


def test_a_dataset_picks_the_recorded_models_that_have_it(tmp_path):
    recorded = [run for run in load_runs([RECORDED]) if not selection.thinks(run)]
    recorded = [run for run in recorded if run.traces["problem_id"].is_unique]
    dataset = recorded[-1].dataset
    chosen = sare.Choices({"out": tmp_path, "datasets": dataset.upper(), "n": 5})
    assert paths(chosen) == [run.path for run in recorded if run.dataset == dataset]
    assert {len(run.traces) for run in chosen.runs} == {5}


def test_the_papers_chapters_take_each_problems_first_sample(tiny_folder, tmp_path):
    sare.Choices({"out": tmp_path, "model": tiny_folder, "n": 2, "samples": 3, **QUICK}, leads=True)
    chosen = sare.Choices({"out": tmp_path})
    assert len(chosen.all_runs[0].traces) == 6 and chosen.runs[0].traces["sample"].tolist() == [0, 0]
    assert set(chosen.runs[0].steps["id"]) <= set(chosen.runs[0].traces["id"])


@pytest.mark.parametrize("content", ['{"version": 3}', "[1]", "not JSON", '{"asked": 1, "runs": 2}'])
def test_a_latest_json_of_the_users_own_stays(tmp_path, content):
    (tmp_path / "latest.json").write_text(content)
    run = real_run(5)
    selection.remember({}, [run], tmp_path)
    assert (tmp_path / "latest.json").read_text() == content
    (chosen,) = sare.Choices({"out": tmp_path}).runs
    assert chosen.path == run.path and len(chosen.traces) == 5


def test_the_selection_that_version_0_3_wrote_is_read(tmp_path):
    (tmp_path / "latest.json").write_text(json.dumps({"asked": {}, "runs": {str(real_run().path): 7}}))
    assert len(sare.Choices({"out": tmp_path}).runs[0].traces) == 7


def test_parameters_come_as_papermill_gives_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"stored": str(real_run().path), "n": "50", "out": 2024, "K": "3"}
    chosen = sare.Choices(variables)
    assert (len(chosen.runs[0].traces), chosen.out, variables["K"]) == (50, tmp_path / "2024", 3)
    with pytest.raises(sare.SareError, match="quotes"):
        sare.Choices({"layers": 143})
    with pytest.raises(sare.SareError, match="n must be of type int"):
        sare.Choices({"n": "many"})


def test_running_the_set_up_again_ignores_a_variable_that_took_a_parameters_name(tmp_path):
    variables = {"In": [""], "sare": sare, "out": tmp_path, "stored": str(real_run().path)}

    def run(*cells):
        for cell in cells:
            variables["In"].append(cell)
            exec(cell, variables)
        return variables["choices"]

    set_up = "choices = sare.Choices(globals())"
    run("model = None\nK = 4", set_up, "for model in ['a title']:\n    pass", "steps = choices.runs[0].steps")
    variables["In"].append("a mistyped cell (")
    assert run(set_up).analysis.K == 4
    assert len(run("model = None\nK = 5\nn = 9", set_up).runs[0].traces) == 9
    assert variables["choices"].analysis.K == 5


def test_a_misspelt_parameter_is_an_error_and_an_undeclared_setting_is_not(tmp_path):
    history = ["", "own = 1", "# Parameters\nown = 2\nn = 3\n"]
    assert sare.Choices({"In": history, "out": tmp_path, "n": 3}).runs
    with pytest.raises(sare.SareError, match=r"no parameter modle\. Did you mean model"):
        sare.Choices({"In": ["", "# Parameters\nmodle = 'x'\n"]})


@pytest.fixture
def two_models(tmp_path):
    """Checkpoints with one folder name. Only the first has a further energy."""
    run, folders = real_run(50), []
    for parent in ("base", "tuned"):
        folders.append(shutil.copytree(run.path, tmp_path / parent / "run"))
        generation = run.manifest["generation"] | {"model": f"/models/{parent}/final"}
        (folders[-1] / "manifest.json").write_text(json.dumps(run.manifest | {"generation": generation}))
        steps = pd.read_parquet(run.path / "steps.parquet").drop(columns="energy_unit", errors="ignore")
        extra = {"energy_unit": steps["energy"] / 2} if parent == "base" else {}
        steps.assign(**extra).to_parquet(folders[-1] / "steps.parquet")
    return [str(folder) for folder in folders]


def test_runs_that_lack_the_energy_are_left_out_and_named(two_models, tmp_path, shown):
    chosen = sare.Choices({"out": tmp_path, "stored": two_models, "energy": "energy_unit"})
    sare.Page("04_profiles", chosen)
    assert [run.model_title for run in chosen.runs] == ["base-final"]
    assert "tuned-final" in shown[1] and "sare.add_energies(run)" in shown[1]
    with pytest.raises(sare.SareError, match=r"sare\.add_energies\(run\)"):
        sare.Choices({"stored": two_models[1], "energy": "energy_unit"})


def test_one_models_exports_do_not_replace_anothers_or_the_users(two_models, tmp_path):
    def export(stored, name):
        own = sare.Page("04_profiles", sare.Choices({"out": tmp_path, "stored": stored, "n": 5}))
        own.save(name, {"row": {"value": 1.0}}, "A caption.")

    def exported():
        return sorted(
            file.relative_to(tmp_path / "tables").as_posix() for file in tmp_path.glob("tables/*/*.csv")
        )

    export(two_models[0], "old")
    (tmp_path / "tables/04_profiles/mine.csv").write_text("mine")
    export(two_models[1], "other")
    export(two_models[0], "new")
    assert exported() == ["04_profiles-final/other.csv", "04_profiles/mine.csv", "04_profiles/new.csv"]


def test_the_front_page_takes_a_chapters_verdict_only_for_the_same_runs_and_parameters(tmp_path):
    base = {"out": tmp_path, "stored": str(real_run().path), "n": 60}
    own = sare.Page("04_profiles", sare.Choices(base | {"K": 3}))
    clustered = own.each(lambda run: sare.find_states(sare.measured_steps(run), 3))
    own.verdict("non_uniform", clustered)
    found = [
        list(reports.chapter_reports(sare.Choices(base | more)))
        for more in ({}, {"K": 3}, {"K": 4}, {"n": 59})
    ]
    assert found == [["04_profiles"], ["04_profiles"], [], []]
