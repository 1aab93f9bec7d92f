"""The chapters' source, their own definitions against oracles, and their results against the library's."""

import ast
import inspect
import re
from importlib import import_module

import jupytext
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import mutual_info_score

import sare_utils as sare
from sare_utils.analysis.bootstrap import Estimate
from sare_utils.book import plots, style, tables
from sare_utils.locations import SOURCES
from tests.analysis.test_effects import steps_in_states
from tests.support.chapters import CHAPTER, SCRIPTS, definitions, real_run, run_in_process

MANUAL = "\n".join(file.read_text(encoding="utf-8") for file in (SOURCES / "book").glob("*.md"))
IN_CODE_FONT = set(re.findall(r"\w+", " ".join(re.findall(r"`+[^`]+`+", MANUAL))))


def names_used(script):
    """Everything of ours that a chapter imports, or takes from a module, from `page` or from `choices`."""
    tree = ast.parse(script.read_text(encoding="utf-8"))
    used, owners = {}, {"sare": sare, "page": sare.Page, "choices": sare.Choices}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sare_utils"):
            module = import_module(node.module)
            for name in (alias.name for alias in node.names):
                used[name] = getattr(module, name, None) or import_module(f"{node.module}.{name}")
    owners |= {name: value for name, value in used.items() if inspect.ismodule(value)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in owners:
            used[node.attr] = getattr(owners[node.value.id], node.attr, None)
    return used


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_chapter_uses_only_documented_names_that_explain_their_arguments(script):
    used = names_used(script)
    assert len(used) > 5 and set(used) - IN_CODE_FONT == set()
    for name, value in used.items():
        if inspect.isfunction(value):
            arguments = set(inspect.signature(value).parameters) - {"self", "ax"}
            assert value.__doc__, name
            if value.__module__.split(".")[1] in ("analysis", "beyond", "book"):
                assert arguments - set(re.findall(r"\w+", value.__doc__)) == set(), name


def computing_lines(cell):
    """Every statement but an import, so hidden layout and sentences count against the visible share."""
    tree = ast.parse(cell.source)
    lines = {node.lineno for node in ast.walk(tree) if isinstance(node, ast.stmt)}
    return len(lines) - sum(isinstance(node, ast.Import | ast.ImportFrom) for node in tree.body)


@pytest.mark.parametrize("number", ["02", "03", "04", "05"])
def test_most_of_the_method_is_visible_and_each_visible_cell_shows_something(number):
    cells = [cell for cell in jupytext.read(CHAPTER[number]).cells if cell.cell_type == "code"]
    visible = [cell for cell in cells if not cell.metadata.get("tags")]
    assert sum(map(computing_lines, visible)) > 0.5 * sum(map(computing_lines, cells))
    for cell in visible:
        last = ast.parse(cell.source).body[-1]
        assert isinstance(last.body[-1] if isinstance(last, ast.For) else last, ast.Expr), cell.source


@pytest.mark.parametrize("remembers", [False, True])
def test_the_markov_test(remembers):
    rng = np.random.default_rng(0)
    paths = rng.integers(0, 3, (300, 3))
    for t in (1, 2):
        source = paths[:, 0 if remembers else t - 1]
        paths[:, t] = np.where(rng.random(300) < 0.5, source, paths[:, t])
    steps = pd.DataFrame({"id": np.repeat(range(300), 3), "state": paths.ravel(), "energy": 0.0})
    bits, shuffled, p = definitions("03").memory_test(steps).values()
    within = [paths[paths[:, 1] == state] for state in range(3)]
    nats = sum(len(own) / 300 * mutual_info_score(own[:, 0], own[:, 2]) for own in within)
    assert bits == pytest.approx(nats / np.log(2))
    assert (p < 0.01 and bits > 3 * shuffled) if remembers else p > 0.05


def test_a_states_typical_words_are_those_that_set_it_apart():
    steps = steps_in_states()
    text = "Step 1: now " + steps["state"].map({1: "gather", 2: "compute", 3: "verify"})
    portraits = definitions("03").portraits(steps.assign(text=text, spectrum=list(np.eye(len(steps)))))
    assert [row["typical words"] for row in portraits.values()] == ["gather", "compute", "verify"]


def test_the_chapters_spectra_are_the_squared_singular_values_of_the_tokens_so_far():
    first, second = np.random.default_rng(0).normal(size=(2, 9, 5))
    expected = [np.linalg.svd(H, compute_uv=False)[:3] ** 2 for H in (first, np.vstack([first, second]))]
    np.testing.assert_allclose(definitions("03").running_spectra([first, second], keep=3), expected)


def test_calibration_agrees_with_scikit_learns():
    rng = np.random.default_rng(0)
    chances = rng.random(1000)
    wrong = rng.random(1000) < chances**2
    observed, predicted = calibration_curve(wrong, chances, n_bins=10, strategy="quantile")
    assert definitions("07", boards={}).calibration_error(wrong, chances) == pytest.approx(
        np.abs(observed - predicted).mean()
    )


def test_figures_draw_on_the_axes_given_and_leave_the_users_style():
    with matplotlib.rc_context({"font.size": 17, "axes.facecolor": "ivory"}):
        before, ax = dict(matplotlib.rcParams), Figure().subplots()
        assert plots.intervals({"a": {"Entropy": Estimate(0.6, 0.5, 0.7, 0)}}, ax=ax) is ax and ax.lines
        plots.one_step(list(np.random.default_rng(0).normal(size=(3, 5, 4))), np.ones(2))
        assert dict(matplotlib.rcParams) == before
        style.use_book_style()
        assert (matplotlib.rcParams["font.size"], matplotlib.rcParams["axes.facecolor"]) == (17, "ivory")
        assert matplotlib.rcParams["axes.grid"]


def test_a_table_of_several_models_groups_its_rows():
    table = tables.as_table({("big", "a"): {"x": 1.0}, ("big", "b"): {"x": 2.0}, ("s_m", "a"): {"x": 3.0}})
    assert tables.to_html(table, "", 1).count('scope="rowgroup"') == 2
    latex = tables.to_latex(table, "100%", 1)
    assert r"s\_m & a & 3.0 \\" in latex and r"\caption{100\%}" in latex and "multirow" not in latex


@pytest.mark.slow
def test_unedited_chapters_agree_with_the_library_under_other_parameters_too(tmp_path, monkeypatch):
    parameters = {"stored": str(real_run().path), "n": 150, "K": 4, "layers": "2:20", "repeats": 1}
    shown = "\n".join(
        run_in_process(CHAPTER[number], monkeypatch, out=tmp_path, **parameters)
        for number in ("02", "03", "04", "05", "06", "00")
    )
    assert shown.count("✓") == 9 and "Edited" not in shown and "worked out here" not in shown
    front = pd.read_csv(tmp_path / "tables/00_front/verdicts.csv", index_col=0)
    library = sare.verdicts(real_run(150), sare.Analysis(K=4, layers="2:20", repeats=1))
    assert front["verdict"].tolist() == library["verdict"].tolist()
    np.testing.assert_allclose(pd.to_numeric(front["value"], errors="coerce"), library["value"])
    assert len(pd.read_csv(next(tmp_path.glob("tables/03_states/transitions-*.csv")))) == 4
    assert pd.read_csv(tmp_path / "tables/04_profiles/energy_ranges.csv")["terms"].item() == 18
