"""How a chapter becomes a page, and the figures' honesty."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.cbook import boxplot_stats
from matplotlib.figure import Figure
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

import sare_utils as sare
from sare_utils.book import layout, page, plots
from tests.support.chapters import real_run


@pytest.fixture
def executed(tmp_path, monkeypatch):
    """A chapter with each kind of cell, and the outputs that a kernel would give it."""
    outputs = []

    def display(shown):
        kind = f"text/{type(shown).__name__.lower()}"
        outputs.append(new_output("display_data", {kind: shown.data}, metadata={kind: shown.metadata or {}}))

    def cell(source, *tags):
        made = new_code_cell(source, outputs=outputs[:], metadata={"tags": list(tags)})
        outputs.clear()
        return made

    monkeypatch.setattr(page, "display", display)
    cells = [new_markdown_cell("# Title\n\nIntroduction."), cell("K = 7", "parameters")]
    own = sare.Page("11_mine", sare.Choices({"out": tmp_path, "stored": str(real_run().path), "n": 5}))
    cells += [cell("page = sare.Page()", "hide-input"), new_markdown_cell("$$\nE = 1 \\tag{4}\n$$")]
    own.figure("line", plots.new_figure(1).subplots(), "A line.", paper="Figure 1")
    own.save("unseen", {"a": {"x": 1}}, "Only saved.")
    cells.append(cell("draw()", "hide-input"))
    own.summary("The answer.")
    return new_notebook(cells=[*cells, cell("conclude()", "hide-input")])


def test_a_page_opens_with_its_answer_and_ends_with_its_set_up(executed, tmp_path):
    before = repr(executed)
    cells = layout.as_page(executed, tmp_path).cells
    text = "\n".join(cell.source + str([each.data for each in cell.get("outputs", [])]) for cell in cells)
    order = [
        "# Title",
        "The answer.",
        "Introduction.",
        'id="paper-equation-4"',
        'id="paper-figure-1"',
        "draw()",
    ]
    order += ["conclude()", "About this page", "Computed from", "unseen.csv", "K = 7", "sare.Page()"]
    assert sorted(order, key=text.index) == order and text.count("The answer.") == 1
    assert "base64" not in text and 'href="downloads/figures/11_mine/line.pdf"' in text
    assert sum("hide-input" in cell.metadata.get("tags", []) for cell in cells) == 2
    assert repr(executed) == before


def drawn(draw, table, **options):
    ax = Figure().subplots()
    draw(table, ax=ax, **options)
    points = [x for line in ax.lines if line.get_marker() == "o" for x in line.get_xdata()]
    return ax, [text.get_text() for text in ax.texts], points


@pytest.mark.parametrize("seed", range(3))
def test_a_box_is_tukeys_a_small_group_is_points_and_a_crop_is_counted(seed):
    many = np.random.default_rng(seed).normal(size=200)
    table = pd.DataFrame({"energy": [*many, 50, 60, 0.1, 0.2], "state": [1] * 202 + [2] * 2})
    limit = plots.outlier_limit(table["energy"])
    ax, texts, points = drawn(plots.boxes, table, limit=limit)
    (expected,) = boxplot_stats([*many, 50, 60])
    ends = [expected[name] for name in ("whislo", "q1", "q3", "whishi")]
    np.testing.assert_allclose(np.delete(ax.lines[0].get_xdata(), 2), ends)
    assert sorted(points) == sorted([0.1, 0.2, *expected["fliers"][expected["fliers"] < 50]])
    assert texts == ["→2", "202", "2", "count"] and many.max() < limit < ax.get_xlim()[1] < 50
    assert plots.outlier_limit(many) is None


def test_a_violin_counts_both_halves_and_draws_a_small_one_as_points():
    table = pd.DataFrame(
        {"energy": np.arange(34.0), "state": 1, "correct": [True] * 30 + [False] * 3 + [None]}
    )
    _, texts, points = drawn(plots.violins, table)
    assert texts == ["30 / 3", "right / wrong"] and points == [30, 31, 32]
    assert drawn(plots.violins, table.assign(correct=None))[1][0] == "0 / 0"


def test_a_cropped_axis_says_what_it_leaves_out():
    ax = plots.mark_cropped([1, 2, 30, 45.5], 5, ax=Figure().subplots())
    assert ax.get_xlim()[1] == 5 and ax.texts[0].get_text().startswith("2 more, up to 45.5")
