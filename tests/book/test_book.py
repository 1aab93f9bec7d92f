"""Every notebook, through papermill, on a small real run; and the built book, in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from pypdf import PdfReader

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.cli import arguments
from sare_utils.locations import RECORDED, SOURCES
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import load_runs
from tests.support.chapters import CHAPTER, SCRIPTS, outputs, real_run, run_in_process, run_papermill

pytestmark = pytest.mark.slow
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISH = ["--pdf", "--repository", "https://example.invalid/owner/book"]
POOR = ["one class", "one trace", "no steps"]
HOSTILE = (
    r'<script>window.hacked=1</script><img src="https://example.invalid/a"> $\nonsense{$ \(\bad\) =1+1 "'
    " `code` ```{raw} html"
)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("real")
    assert arguments.main(["run", "--n", "48", "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    out = tmp_path_factory.mktemp("recorded")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(out / "no-models")}
    subprocess.run(
        [sys.executable, "-m", "sare_utils", "book", "--out", out, *PUBLISH], env=offline, check=True
    )
    return out


@pytest.fixture(scope="module")
def visit():
    """Opens a page, and fails on a console error or a request that leaves the book's folder."""
    executable = os.environ.get("SARE_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not executable and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH, or SARE_CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, faults = browser.new_page(viewport={"width": 1300, "height": 900}), []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))

        def open_page(file):
            faults.clear()
            page.goto(file.as_uri(), wait_until="networkidle")
            page.evaluate("window.MathJax?.startup?.promise")
            assert faults == [], file.name
            return page

        yield open_page


def prose(page):
    return "\n".join(page.locator("article .cell_output").all_inner_texts())


def test_the_default_model_gets_some_builtin_problems_right(built):
    (run,) = built.glob("runs/*/*")
    assert 0.25 <= sare.load_run(run).traces["correct"].mean() <= 0.75


OVERFLOWING = """() => {
    document.querySelectorAll('details.sare-printed').forEach(folded => folded.open = true);
    const edge = document.querySelector('article').getBoundingClientRect().right + 1;
    const wide = [...document.querySelectorAll('article :is(table, img, .sare-trace)')]
        .filter(each => each.getBoundingClientRect().right > edge || each.scrollWidth > each.clientWidth + 2);
    const scrolls = document.documentElement.scrollWidth > innerWidth;
    return [scrolls, ...wide.map(each => each.innerText.slice(0, 60))];
}"""


def page_of(script):
    return "index.html" if script.stem == "00_front" else f"{script.stem}.html"


@pytest.mark.parametrize("which", ["built", "recorded"])
def test_every_page_opens_cleanly_and_fits_a_desktop_and_a_phone(which, visit, request):
    out, formulas = request.getfixturevalue(which), 0
    for file in sorted((out / "book").glob("*.html")):
        page = visit(file)
        assert page.locator(".math").count() == page.locator(".math mjx-container").count(), file.name
        assert page.locator("mjx-merror, mjx-mtext[style*=red]").count() == 0, file.name
        assert page.evaluate(
            "[...document.querySelectorAll('article img')].every(i => i.naturalWidth && i.alt)"
        )
        assert not re.search(r"\bnan\b|Edited\.", prose(page), re.IGNORECASE), file.name
        formulas += page.locator("mjx-container").count()
        for width in (390, 1300) if page.locator("article").count() else ():
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate(OVERFLOWING) == [False], (file.name, width)
    assert formulas > 10 and all((out / "book" / page_of(script)).exists() for script in SCRIPTS)
    for kind, suffix, twin in (("tables", ".csv", ".tex"), ("figures", ".png", ".pdf")):
        files = list(out.glob(f"{kind}/*/*{suffix}"))
        assert len(files) > 10 and all(file.with_suffix(twin).stat().st_size for file in files)
    for file in out.glob("book/_sources/*.ipynb"):  # the pages leave out stderr, and these keep it
        assert str(out) not in file.read_text() and '"stderr"' not in file.read_text(), file.name


def test_the_recorded_book_shows_every_model_on_a_page_and_the_readme_repeats_its_verdicts(recorded, visit):
    front = visit(recorded / "book/index.html")
    assert front.locator("article blockquote").first.inner_text().startswith("These are not")
    assert "worked out here" not in prose(front) and "was changed" not in prose(front)
    detection = prose(visit(recorded / "book/05_detection.html"))
    assert all(run.model_title in detection for run in load_runs([RECORDED]))
    numbers = {paper_tables.FIGURE_OF.get(run.dataset) for run in load_runs([RECORDED])} - {None}
    assert all((recorded / f"figures/04_profiles/figure_{number}.pdf").exists() for number in numbers)
    assert len(list(recorded.glob("tables/0[156]_*[ns]/table_*_printed.tex"))) == 10
    verdicts = pd.read_csv(recorded / "tables/00_front/verdicts.csv", index_col=0)
    rows = (SOURCES / "README.md").read_text().splitlines()
    for claim, row in verdicts.iterrows():
        (line,) = (line for line in rows if line.startswith(f"| {claim} |"))
        assert row["verdict"] in line and float(re.search(r"\d\.\d\d", line)[0]) == pytest.approx(
            row["ours"], abs=0.011
        )


def test_a_page_offers_a_notebook_that_installs_the_package_first(recorded, built, visit):
    page = visit(recorded / "book/04_profiles.html")
    offered = page.locator("a.btn-download-source-button").get_attribute("href")
    assert "pip install" not in page.locator("article").text_content()
    first, title = nbformat.read(recorded / "book" / offered, 4).cells[:2]
    assert f'%pip install --quiet "git+{PUBLISH[2]}"' in first.source and title.source.startswith("# ")
    assert "pip install" not in (built / "book" / offered).read_text()


def test_the_pdf_holds_every_chapter_with_its_figures_and_its_maths(recorded):
    pages = PdfReader(recorded / "book/book.pdf").pages
    text = " ".join(" ".join(page.extract_text() for page in pages).split())
    for script in SCRIPTS:
        assert re.search(r"^# # (.{20})", script.read_text(), re.M)[1] in text
    assert sum(len(page.images) for page in pages) > 25
    assert r"\sum_" in CHAPTER["02"].read_text() and r"\sum_" not in text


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
    assert float(verdicts["ours"][0]) == pytest.approx(expected)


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
    states = prose(visit(tmp_path / "book/03_states.html"))
    assert "not the one that wrote these traces" in states and "go backward" in states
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
    assert shares["by chance"].item() == pytest.approx(
        (3 - 1) / (len(sare.measured_steps(real_run(100))) - 1)
    )
    assert pd.read_csv(tmp_path / "output/tables/04_profiles/energy_ranges.csv")["terms"].item() == 21


def test_a_misspelt_parameter_is_an_error(tmp_path):
    result = run_papermill(tmp_path, CHAPTER["01"], "-p", "modle", SMALL)
    assert result.returncode == 1 and "no parameter modle. Did you mean model?" in result.stderr
