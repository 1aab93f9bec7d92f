"""Every notebook, through papermill, on a small real run; and the built book, in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields

import jupytext
import nbformat
import pandas as pd
import papermill
import pytest
from playwright.sync_api import sync_playwright
from pypdf import PdfReader

import sare_utils as sare
from sare_utils.book import building
from sare_utils.cli import arguments
from sare_utils.locations import SOURCES

SCRIPTS = sorted((SOURCES / "notebooks").glob("*.py"))
CHAPTER = {script.stem[:2]: script for script in SCRIPTS}
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISH = ["--pdf", "--repository", "https://example.invalid/owner/book"]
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
        assert not re.search(r"\bnan\b|Warning|tokens/s", prose(page), re.IGNORECASE), file.name
        formulas += page.locator("mjx-container").count()
        for width in (390, 1300) if page.locator("article").count() else ():
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate(OVERFLOWING) == [False], (file.name, width)
    assert formulas > 10 and all((out / "book" / page_of(script)).exists() for script in SCRIPTS)
    for kind, suffix, twin in (("tables", ".csv", ".tex"), ("figures", ".png", ".pdf")):
        files = list(out.glob(f"{kind}/*/*{suffix}"))
        assert len(files) > 10 and all(file.with_suffix(twin).stat().st_size for file in files)
    assert not any(str(out) in file.read_text() for file in out.glob("book/_sources/*"))


def test_the_recorded_book_has_both_models_and_the_readme_repeats_its_verdicts(recorded, visit):
    assert (
        visit(recorded / "book/index.html")
        .locator("article blockquote")
        .first.inner_text()
        .startswith("These are not")
    )
    other = prose(visit(recorded / "book/05_detection-SmolLM2-360M-Instruct.html"))
    assert "SmolLM2-360M-Instruct on GSM8K (800 traces)" in other and "1.7B" not in other
    assert all((recorded / f"figures/04_profiles/figure_{number}.pdf").exists() for number in (1, 2, 3))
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
    assert sum(len(page.images) for page in pages) > 30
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


@pytest.mark.parametrize("case", ["one class", "one trace", "no steps"])
def test_a_poor_run_gives_a_book_that_says_so_and_keeps_text_as_text(built, visit, tmp_path, case):
    folder = shutil.copytree(next(built.glob("runs/*/*")), tmp_path / "run")
    traces = pd.read_parquet(folder / "traces.parquet").assign(
        correct=False, correct_paper=False, response=HOSTILE
    )
    traces = {"one class": traces, "one trace": traces[:1], "no steps": traces.assign(n_steps=0)}[case]
    traces.to_parquet(folder / "traces.parquet")
    pd.read_parquet(folder / "steps.parquet").assign(text="=" + HOSTILE).to_parquet(folder / "steps.parquet")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["generation"]["dataset"] = HOSTILE
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert arguments.main(["book", str(folder), "--out", str(tmp_path), "--layers", "2:30"]) == 0
    assert_text_stays_text(tmp_path, visit)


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


@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        ("# %%\nshare = 1 / 0", r"share = 1 / 0[\s\S]*ZeroDivisionError"),
        ("# %% [markdown]\n# [a](nowhere.md)", "nowhere"),
    ],
)
def test_a_failing_notebook_or_a_warning_fails_the_build_and_keeps_the_last_book(
    built, tmp_path, cell, shown
):
    for folder in ("book", "notebooks"):
        (tmp_path / folder).mkdir()
    (tmp_path / "book/_config.yml").write_text('execute: {execute_notebooks: "off"}')
    contents = "format: jb-book\nroot: status\nparts: [{chapters: [{file: broken}]}]"
    (tmp_path / "book/_toc.yml").write_text(contents)
    (tmp_path / "notebooks/broken.py").write_text(f"# %% [markdown]\n# # Broken\n\n{cell}")
    with pytest.raises(sare.SareError, match=shown):
        building.build([], built, building.Build(sources=tmp_path))
    assert (built / "book/05_detection.html").exists()


def run_papermill(folder, script, *parameters):
    """As the README has it: pair the script with a notebook, then call papermill's own command."""
    nbformat.write(jupytext.read(script), folder / "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", *parameters]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env=os.environ | {"JUPYTER_PREFER_ENV_PATH": "1"}
    )


def test_plain_papermill_runs_another_model_and_later_chapters_read_it(tmp_path):
    asked = ["-p", "model", SMALL, "-p", "n", "4", "-p", "max_new_tokens", "96", "-p", "retries", "0"]
    assert run_papermill(tmp_path, CHAPTER["01"], *asked).returncode == 0
    assert "tokens/s" in (tmp_path / "out.ipynb").read_text()
    for parameters in ([], ["-p", "model", SMALL, "-p", "K", "2"]):
        assert run_papermill(tmp_path, CHAPTER["03"], *parameters).returncode == 0
        output = (tmp_path / "out.ipynb").read_text()
        assert "SmolLM2-135M-Instruct on built-in problems (4 traces)" in output and "tokens/s" not in output
    assert len(list(tmp_path.glob("output/runs/*/*"))) == 1


def test_a_chapter_runs_alone_on_a_recorded_dataset_with_no_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "no-models"))
    asked = ["-p", "datasets", "csqa", "-p", "K", "5", "-p", "layers", "2:23"]
    assert run_papermill(tmp_path, CHAPTER["04"], *asked).returncode == 0
    shares = pd.read_csv(tmp_path / "output/tables/04_profiles/variance_shares.csv", index_col=0)
    assert shares.index.tolist() == ["CSQA"] and shares["highest state"].item() <= 5
    assert pd.read_csv(tmp_path / "output/tables/04_profiles/energy_ranges.csv")["terms"].tolist() == [21, 21]


def test_a_misspelt_parameter_is_an_error(tmp_path):
    result = run_papermill(tmp_path, CHAPTER["01"], "-p", "modle", SMALL)
    assert result.returncode == 1 and "no parameter modle. Did you mean model?" in result.stderr


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_every_setting_is_a_parameter_that_papermill_sees(script, tmp_path):
    nbformat.write(jupytext.read(script), tmp_path / "in.ipynb")
    declared = set(papermill.inspect_notebook(str(tmp_path / "in.ipynb")))
    assert {
        "model",
        "datasets",
        "out",
        "stored",
        *(setting.name for setting in fields(sare.Settings)),
    } <= declared
