"""Every notebook, through papermill, on a small real run; and the built book, in a browser."""

import json
import os
import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest

import sare_utils as sare
from sare_utils.cli import arguments
from sare_utils.store.folder import RunFolder
from tests.support.browser import assert_pages_open_cleanly_and_fit, page_of, prose, visitor
from tests.support.chapters import CHAPTER, SCRIPTS, outputs, real_run, run_in_process, run_papermill

pytestmark = pytest.mark.slow
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOR = ["one class", "one trace", "no steps"]
HOSTILE = (
    r'<script>window.hacked=1</script><img src="https://example.invalid/a"> $\nonsense{$ \(\bad\) =1+1 "'
    " `code` ```{raw} html"
)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The main job as a user does it, outside the checkout and with a chapter edited."""
    folder, installed = tmp_path_factory.mktemp("real"), os.environ.get("SARE_TEST_COMMAND")
    command = [installed] if installed else [sys.executable, "-m", "sare_utils"]
    subprocess.run([*command, "notebooks"], cwd=folder, check=True)
    with (folder / "notebooks/02_energy.py").open("a") as chapter:
        chapter.write("\n# %% [markdown]\n# An edit of our own.\n")
    subprocess.run([*command, "run", "--n", "48", "--notebooks", "notebooks"], cwd=folder, check=True)
    return folder / "output"


@pytest.fixture(scope="module")
def visit():
    with visitor() as opened:
        yield opened


def test_the_default_model_gets_some_builtin_problems_right(built):
    (run,) = built.glob("runs/*/*")
    assert 0.25 <= sare.load_run(run).traces["correct"].mean() <= 0.75


def test_the_book_holds_the_users_edit_and_the_recorded_step_labels(built):
    assert "An edit of our own" in (built / "book/02_energy.html").read_text()
    assert "MR-GSM8K (" in (built / "book/08_steps.html").read_text()


def test_every_page_opens_cleanly_and_fits_a_desktop_and_a_phone(built, visit):
    assert_pages_open_cleanly_and_fit(built, visit)


def test_a_book_of_ones_own_run_shows_its_traces_and_offers_notebooks_that_read_it(built, visit):
    run = sare.load_run(*built.glob("runs/*/*"))
    page = visit(built / "book/explorer.html")
    assert page.locator(".sare-trace .question").inner_text().removeprefix("Question. ") in set(
        run.traces["question"]
    )
    assert page.locator(".sare-links a").count() == 0
    cells = nbformat.read(built / "book/_sources/04_profiles.ipynb", 4).cells
    (chosen,) = (cell.source for cell in cells if "injected-parameters" in cell.metadata.tags)
    exec(chosen, variables := {})
    assert [[built.parent / path, *extent] for path, *extent in variables["stored"]] == [[run.path, 48, 1]]
    assert not any("pip install" in cell.source for cell in cells)


def assert_text_stays_text(out, visit):
    for script in SCRIPTS:
        page = visit(out / "book" / page_of(script))
        assert (
            page.evaluate("window.hacked") is None and page.locator(".cell_output mjx-container").count() == 0
        )
        assert not re.search(r"\bnan\b", prose(page), re.IGNORECASE), script.name
        assert script.stem != "01_generation" or HOSTILE in prose(page)
        assert not "04" <= script.stem < "08" or "Cannot be computed" in prose(page)
    assert not any(re.search(r'(^|,)"?=', table.read_text(), re.M) for table in out.glob("tables/*/*.csv"))


def poor_run(folder, case):
    run = real_run(48)
    RunFolder(folder).put("steps", run.steps.assign(text="=" + HOSTILE))
    traces = run.traces.assign(correct=False, correct_paper=False, response=HOSTILE)
    poor = {"one class": traces, "one trace": traces[:1], "no steps": traces.assign(n_steps=0)}
    RunFolder(folder).put("traces", poor[case])
    generation = run.manifest["generation"] | {"dataset": HOSTILE}
    (folder / "manifest.json").write_text(json.dumps(run.manifest | {"generation": generation}))
    return str(folder)


@pytest.mark.parametrize("case", POOR)
def test_every_chapter_runs_on_a_poor_run_and_says_what_it_cannot_compute(tmp_path, monkeypatch, case):
    stored = poor_run(tmp_path / "run", case)
    for script in SCRIPTS:
        shown = run_in_process(script, monkeypatch, stored=stored, out=tmp_path)
        assert not re.search(r"\bnan\b", re.sub(r'src="data:.*?"', "", shown), re.IGNORECASE), script.name
        assert not "04" <= script.stem < "08" or "Cannot be computed" in shown


def test_poor_runs_give_a_book_that_keeps_text_as_text(visit, tmp_path):
    folders = [poor_run(tmp_path / "runs" / case, case) for case in POOR]
    assert arguments.main(["book", *folders, "--out", str(tmp_path), "--layers", "2:20"]) == 0
    assert_text_stays_text(tmp_path, visit)


def test_another_energy_gives_a_book_of_the_runs_that_have_it(visit, tmp_path):
    """Of three models, which share no dataset, two have that energy."""
    run = real_run(80)
    for name in ("one", "two", "older"):
        folder, unit = RunFolder(tmp_path / "runs" / name), run.steps["energy_debiased"]
        steps = run.steps.drop(columns="energy_unit", errors="ignore")
        folder.put("steps", steps if name == "older" else steps.assign(energy_unit=unit))
        folder.put("traces", run.traces)
        folder.put("scores", run.extra("scores"))
        generation = run.manifest["generation"] | {"model": f"owner/{name}", "dataset": f"{name}.csv"}
        (folder.path / "manifest.json").write_text(json.dumps(run.manifest | {"generation": generation}))
    assert (
        arguments.main(["book", str(tmp_path / "runs"), "--out", str(tmp_path), "--energy", "energy_unit"])
        == 0
    )
    front = prose(visit(tmp_path / "book/index.html"))
    assert (
        "Left out, since they lack energy_unit: older on older.csv" in front
        and "energy = energy_unit" in front
    )
    expected = sare.verdicts(run, sare.Analysis(energy="energy_debiased"), only=["non_uniform"])[
        "value"
    ].item()
    verdicts = pd.read_csv(tmp_path / "tables/00_front/verdicts.csv")
    assert float(verdicts["value"][0]) == pytest.approx(expected)


def test_scored_traces_with_hardly_a_label_give_a_book_of_what_needs_none(tiny_folder, visit, tmp_path):
    rows = [
        {
            "id": f"={n}",
            "question": f"{HOSTILE} {n}",
            "response": f"{HOSTILE}\nSo it is {n**n}.",
            "model": HOSTILE,
        }
        for n in range(45)
    ]
    rows[1] |= {"is_correct": False}
    (tmp_path / "a.json").write_text(json.dumps([*rows, {"question": "q", "response": ""}]))
    assert (
        arguments.main(["score", str(tmp_path / "a.json"), "--model", tiny_folder, "--out", str(tmp_path)])
        == 0
    )
    assert_text_stays_text(tmp_path, visit)
    explorer = visit(tmp_path / "book/explorer.html")
    explorer.locator("select[name=question]").select_option(index=3)
    assert (
        HOSTILE in explorer.locator(".sare-trace").inner_text() and explorer.evaluate("window.hacked") is None
    )
    states = prose(visit(tmp_path / "book/03_states.html"))
    assert (
        "not the one that wrote these traces" in states and "return to an earlier reasoning state" in states
    )
    assert "Not testable" in prose(visit(tmp_path / "book/index.html"))
    assert (
        run_papermill(tmp_path, CHAPTER["03"], "-p", "out", ".", "-p", "steps", "paragraphs").returncode == 0
    )
    assert len(list(tmp_path.glob("runs/*/*"))) == 2


def test_plain_papermill_runs_another_model_and_later_chapters_read_it(tmp_path):
    asked = ["-p", "model", SMALL, "-p", "n", "4", "-p", "max_new_tokens", "96", "-p", "retries", "0"]
    assert run_papermill(tmp_path, CHAPTER["01"], *asked).returncode == 0
    assert "tokens/s" in (tmp_path / "out.ipynb").read_text()
    for parameters in ([], ["-p", "model", SMALL, "-p", "K", "2"]):
        assert run_papermill(tmp_path, CHAPTER["03"], *parameters).returncode == 0
        output = outputs(tmp_path)
        assert "SmolLM2-135M-Instruct on built-in problems (4 traces)" in output and "tokens/s" not in output
    assert len(pd.read_csv(next(tmp_path.glob("output/tables/03_states/transitions-*.csv")))) == 2
    assert len(list(tmp_path.glob("output/runs/*/*"))) == 1


def test_a_chapter_runs_alone_on_a_recorded_dataset_with_no_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no-models"))
    run = real_run()
    asked = ["-p", "model", run.model, "-p", "datasets", run.dataset, "-p", "K", 3, "-p", "layers", "2:23"]
    assert run_papermill(tmp_path, CHAPTER["04"], *asked, "-r", "n", 100).returncode == 0
    assert f"{run.label} (100 traces)" in outputs(tmp_path)
    shares = pd.read_csv(tmp_path / "output/tables/04_profiles/variance_shares.csv", index_col=0)
    steps = sare.find_states(sare.measured_steps(real_run(100), sare.Analysis(layers="2:23")), k=3)
    means = steps.groupby("state")["energy"].transform("mean")
    assert shares["between reasoning states"].item() == pytest.approx(means.var() / steps["energy"].var())
    assert pd.read_csv(tmp_path / "output/tables/04_profiles/energy_ranges.csv")["terms"].item() == 21


def test_a_misspelt_parameter_is_an_error(tmp_path):
    result = run_papermill(tmp_path, CHAPTER["01"], "-p", "modle", SMALL)
    assert result.returncode == 1 and "no parameter modle. Did you mean model?" in result.stderr
