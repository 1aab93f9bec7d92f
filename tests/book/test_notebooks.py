"""Copying the chapters out, and building from edited copies."""

import os

import jupytext
import nbformat

from sare_utils import locations
from sare_utils.book import building, notebooks
from sare_utils.cli import arguments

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


def test_a_book_takes_the_later_of_an_edited_pair_its_parameters_and_added_chapters(tmp_path):
    sources, edited = tmp_path / "sources", tmp_path / "edited"
    for folder in (sources / "book", sources / "notebooks", edited):
        folder.mkdir(parents=True)
    (sources / "book/_config.yml").write_text('execute: {execute_notebooks: "off"}')
    (sources / "book/_toc.yml").write_text(
        "format: jb-book\nroot: status\nparts: [{chapters: [{file: 01_a}, {file: speed}]}]"
    )
    (sources / "book/speed.md").write_text("# Speed")
    for file, k in ((sources / "notebooks/01_a.py", 7), (edited / "01_a.py", 6), (edited / "09_mine.py", 4)):
        file.write_text("# %% [markdown]\n# # Title\n\n" + PARAMETERS.format(k))
    jupytext.write(
        jupytext.reads("# %% [markdown]\n# # Title\n\n" + PARAMETERS.format(5), "py:percent"),
        edited / "01_a.ipynb",
    )
    os.utime(edited / "01_a.py", (1, 1))
    front = building.build([], tmp_path, building.Build({"folds": 9}, edited, sources=sources))
    assert "K is 5 and folds is 9" in front.with_name("01_a.html").read_text()
    assert "K is 4" in front.with_name("09_mine.html").read_text()
