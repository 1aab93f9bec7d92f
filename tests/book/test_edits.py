"""The manual's edits, through papermill: each changes its chapter, and the front page follows."""

import re

import pandas as pd
import pytest
from sklearn.mixture import GaussianMixture

import sare_utils as sare
from sare_utils.analysis.claims import claims
from sare_utils.analysis.features import paper_features
from sare_utils.locations import SOURCES
from tests.beyond.test_detector import rows
from tests.inputs.test_traces import lines
from tests.support.chapters import CHAPTER, outputs, real_run, run_papermill

pytestmark = pytest.mark.slow
N = 200


def from_the_manual(heading):
    manual = (SOURCES / "book/notebooks.md").read_text(encoding="utf-8")
    code = re.search(rf"### {heading}\n.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    assert len([line for line in code.splitlines() if line]) <= 5 and not re.search(r"\b_\w", code)
    return code


def edited(number, pattern, replacement):
    text, count = re.subn(pattern, replacement, CHAPTER[number].read_text(encoding="utf-8"), flags=re.M)
    assert count == 1
    return text


def assert_front_page_follows(folder, chapter, key, run, analysis, said):
    """The chapter's verdict is the library's for that `analysis`, and not the default's."""
    parameters = ["-p", "stored", run.path, "-p", "n", N]
    for source in (chapter, CHAPTER["00"]):
        result = run_papermill(folder, source, *parameters)
        assert result.returncode == 0, result.stderr[-3000:]
    (table,) = folder.glob(f"output/tables/*/verdict-{key}.csv")
    in_chapter = pd.read_csv(table)[claims()[key].unit].item()
    in_front = pd.read_csv(folder / "output/tables/00_front/verdicts.csv", index_col="claim")["value"]
    run = sare.load_run(run.path, N)
    default, expected = (sare.verdicts(run, how, only=[key])["value"].item() for how in (None, analysis))
    assert float(in_front[claims()[key].title]) == pytest.approx(in_chapter, abs=1e-12)
    assert in_chapter == pytest.approx(expected) and abs(expected - default) > 1e-4
    assert "The method was changed" in outputs(folder) and said in outputs(folder)


def test_another_recorded_energy(tmp_path):
    chapter = edited("04", r'^energy = "energy".*\n', from_the_manual("Another recorded energy"))
    analysis = sare.Analysis(energy="energy_debiased")
    assert_front_page_follows(tmp_path, chapter, "non_uniform", real_run(), analysis, "energy_debiased")


def test_a_gaussian_mixture(tmp_path):
    chapter = edited("03", r"^clusterer = KMeans.*\n", from_the_manual("A Gaussian mixture"))
    analysis = sare.Analysis(clusterer=GaussianMixture(7, random_state=0))
    assert_front_page_follows(tmp_path, chapter, "roles", real_run(), analysis, "GaussianMixture")


def test_a_13th_feature(tmp_path):
    line = from_the_manual("A 13th feature")
    chapter = edited("05", r'^( +)"top_state_ratio".*\n', lambda old: old[0] + old[1] + line)
    analysis = sare.Analysis(
        features=lambda steps: paper_features(steps) | {"last": steps["energy"].iloc[-1]}
    )
    assert_front_page_follows(
        tmp_path, chapter, "against_confidence", real_run(), analysis, "its own features"
    )


@pytest.fixture
def own_run(tiny_folder, tmp_path):
    (tmp_path / "mine.jsonl").write_text(lines(rows(80, 0)))
    return sare.score(tmp_path / "mine.jsonl", tiny_folder, tmp_path / "scored", dtype="float32")


def test_an_energy_of_ones_own(own_run, tmp_path):
    cell = from_the_manual("An energy of your own")
    chapter = edited("04", r"^page = sare.Page.*\n", lambda old: f"{old[0]}\n# %%\n{cell}")
    assert_front_page_follows(
        tmp_path, chapter, "non_uniform", own_run, sare.Analysis(energy="cosine"), "cosine"
    )


def test_an_edited_cka_is_what_chapter_2_measures_with(own_run, tmp_path):
    chapter = edited("02", r"1 - cka\(below, above\)", "2 - 2 * cka(below, above)")
    result = run_papermill(tmp_path, chapter, "-p", "stored", own_run.path, "-p", "remeasure", True)
    assert result.returncode == 0, result.stderr[-3000:]
    median = pd.read_csv(tmp_path / "output/tables/02_energy/energy.csv")["median"].item()
    assert median == pytest.approx(2 * own_run.steps["energy"].median(), rel=1e-3)
    assert "differs from the library's CKA" in outputs(tmp_path)


def test_the_front_page_follows_an_edited_effect_size(tmp_path):
    chapter = edited("04", r"return between / variance", "return 100 * between / variance")
    for source in (chapter, CHAPTER["00"]):
        assert run_papermill(tmp_path, source, "-p", "stored", real_run().path, "-p", "n", N).returncode == 0
    front = pd.read_csv(tmp_path / "output/tables/00_front/verdicts.csv")
    library = sare.verdicts(real_run(N), only=["non_uniform"])["value"].item()
    assert float(front["value"].iloc[0]) == pytest.approx(100 * library)
    assert "its own share of variance" in outputs(tmp_path)
