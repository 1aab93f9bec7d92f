"""Copying the chapters out, and building from edited copies."""

import os

import jupytext
import nbformat
import pandas as pd
import pytest

import sare_utils as sare
from sare_utils import locations
from sare_utils.book import building, notebooks
from sare_utils.book.exports import OLD_MARKER
from sare_utils.cli import arguments
from tests.book.test_exports import read, write
from tests.support.chapters import real_run

TITLE = "# %% [markdown]\n# # Title\n\n"
MINE = """# %%
import sare_utils as sare

choices = sare.Choices(globals())
page = sare.Page("09_mine", choices)
counts = page.each(lambda run: {"traces": len(run.traces), "folds": choices.analysis.folds})
page.table("counts", counts, "A chapter with no parameter cell.")
"""
PARAMETERS = '# %% tags=["parameters"]\nK = {}\nfolds = 2\n\n# %%\nprint("K is", K, "and folds is", folds)\n'


def test_copying_out_pairs_every_chapter_and_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert arguments.main(["notebooks"]) == 0
    for original in (locations.SOURCES / "notebooks").glob("*.py"):
        notebook = nbformat.read(tmp_path / "notebooks" / f"{original.stem}.ipynb", 4)
        assert notebook.metadata.jupytext.formats == "ipynb,py:percent"
        assert [c.source for c in notebook.cells] == [c.source for c in jupytext.read(original).cells]
    (tmp_path / "notebooks/02_energy.py").write_text("# %%\nmine = 1\n")
    (tmp_path / "notebooks/02_energy.ipynb").unlink()
    assert [file.name for file in notebooks.copy_out(tmp_path / "notebooks")] == ["02_energy.ipynb"]
    assert "mine = 1" in (tmp_path / "notebooks/02_energy.ipynb").read_text()
    monkeypatch.chdir(tmp_path / "notebooks")
    assert locations.output_dir() == tmp_path / "output"


def small_book(sources):
    for folder in (sources / "book", sources / "notebooks"):
        folder.mkdir(parents=True)
    (sources / "book/_config.yml").write_text('execute: {execute_notebooks: "off"}')
    contents = "format: jb-book\nroot: status\nparts: [{chapters: [{file: 01_a}, {file: speed}]}]"
    (sources / "book/_toc.yml").write_text(contents)
    (sources / "book/speed.md").write_text("# Speed")
    (sources / "notebooks/01_a.py").write_text(TITLE + PARAMETERS.format(7))
    return sources


@pytest.mark.slow
def test_a_book_takes_edited_and_added_chapters_and_leaves_the_users_files(tmp_path):
    sources, edited = (
        small_book(tmp_path / "sources"),
        write(tmp_path / "edited", {"09_mine.py": TITLE + MINE}),
    )
    (edited / "01_a.py").write_text(TITLE + PARAMETERS.format(6))
    jupytext.write(jupytext.reads(TITLE + PARAMETERS.format(5), "py:percent"), edited / "01_a.ipynb")
    os.utime(edited / "01_a.py", (1, 1))
    users = ["book/.git/HEAD", "book/CNAME", "tables/09_mine-for-thesis/a.csv", "figures/09_mine/mine.pdf"]
    write(tmp_path, dict.fromkeys(users, "mine"))

    front = building.build([real_run(5)], tmp_path, building.Build({"folds": 9}, edited, sources=sources))
    assert "K is 5 and folds is 9" in front.with_name("01_a.html").read_text()
    counts = pd.read_csv(tmp_path / "tables/09_mine/counts.csv")
    assert counts[["traces", "folds"]].to_numpy().tolist() == [[5, 9]]

    building.build([], tmp_path, building.Build(sources=sources))
    assert not front.with_name("09_mine.html").exists()
    assert all((tmp_path / name).read_text() == "mine" for name in users)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        ("# %%\nshare = 1 / 0", r"share = 1 / 0[\s\S]*ZeroDivisionError"),
        ("# %% [markdown]\n# [a](nowhere.md)", "nowhere"),
    ],
)
def test_a_failing_notebook_or_a_warning_fails_the_build_and_keeps_the_last_book(tmp_path, cell, shown):
    sources, last = small_book(tmp_path / "sources"), {OLD_MARKER: "", "status.html": "the last book"}
    (sources / "notebooks/01_a.py").write_text(TITLE + cell)
    write(tmp_path / "book", last)
    with pytest.raises(sare.SareError, match=shown):
        building.build([], tmp_path, building.Build(sources=sources))
    assert read(tmp_path / "book") == last
