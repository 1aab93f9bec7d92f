"""Chapter 9: its definitions on planted and null data, and its page on a user's own run."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import sare_utils as sare
from tests.support.chapters import CHAPTER, definitions, run_in_process
from tests.support.thinking import labelled_table, write_for_the_model

anatomy = definitions("09", MEASURED="measured", ADJUSTED="adjusted")


def test_shapley_shares_split_evenly_what_two_causes_both_explain():
    a, b, noise = np.linalg.qr(np.random.default_rng(0).normal(size=(50, 4)) * [0, 1, 1, 1] + 1)[0].T[1:]
    found = anatomy.shapley_shares(
        {"a": a[:, None], "twin": 3 * a[:, None], "b": b[:, None]}, 2 * a + b + noise
    )
    assert found["share"].tolist() == pytest.approx([2 / 6, 2 / 6, 1 / 6])
    assert found["alone"].tolist() == pytest.approx([4 / 6, 4 / 6, 1 / 6])


def test_a_term_that_never_varies_supplies_no_variance_however_large_it_is():
    profiles = [[5, 0.1, 0.1, 0.1], [5, 0.2, 0.3, 0.2]]
    found = anatomy.split_by_depth(pd.DataFrame({"depth_profile": profiles}))
    assert list(found.values()) == pytest.approx([0, 0.25, 0.75])


def test_a_headers_number_is_no_number_of_the_sum():
    texts = ["Step", " ", "1", "2", ":", " So", " 3", " +", ".\n"]
    tokens = pd.DataFrame({"id": "a", "step": 1, "token": texts, "energy_share": [1] * 8 + [10]})
    assert anatomy.kinds(tokens).tolist()[4:8] == ["“Step N:”", "words", "numbers", "operators"]
    assert anatomy.against_an_even_spread(tokens).tolist() == [0.5, 0.5, 5, 0.5, 0.5]


@pytest.mark.parametrize("effect", [0, 2])
def test_a_phrase_is_measured_on_traces_that_did_not_choose_it(effect):
    rng = np.random.default_rng(0)
    texts = pd.Series([" ".join(rng.choice(list("abcdefgh"), 12)) for _ in range(600)])
    energy = rng.normal(size=600) + effect * texts.str.contains("c d")
    steps = pd.DataFrame({"problem_id": range(600), "text": texts, "energy": energy})
    found = anatomy.telling_phrase(steps.assign(energy_beyond_length=energy))
    assert (found["phrase"] == "“c d”" and found["share of variance"] > 0.25) == bool(effect)
    assert effect or found["share of variance"] < 0.015


def test_a_correlation_through_length_alone_goes_with_length():
    rng = np.random.default_rng(0)
    steps = labelled_table(rng)
    steps["other"] = np.log(steps["n_tokens"]) + rng.normal(0, 0.3, len(steps))
    found = anatomy.rank_correlations(steps, "energy", ["other"])
    assert found["measured", "other"].value == pytest.approx(
        spearmanr(steps["energy"], steps["other"])[0], 1e-5
    )
    assert (
        found["adjusted", "other"].low < 0 < found["adjusted", "other"].high < found["measured", "other"].low
    )


@pytest.mark.parametrize("effect", [0, 1])
def test_the_whole_profile_predicts_an_exit_layer_only_if_it_is_there(effect):
    def p(seed):
        rng = np.random.default_rng(seed)
        terms, trace = rng.normal(size=(130, 20)), np.arange(130) // 4
        exits = effect * (terms[:, 3] - terms[:, 9]) + rng.normal(size=130) + rng.normal(size=33)[trace]
        steps = {"problem_id": trace, "n_tokens": rng.integers(9, 60, 130), "exit": exits}
        return anatomy.from_whole_profile(pd.DataFrame(steps).assign(depth_profile=list(np.exp(terms))))["p"]

    found = sum(p(seed) < 0.05 for seed in range(10))
    assert found == 10 if effect else found <= 1


@pytest.mark.slow
@pytest.mark.parametrize("study", [1, 10])
def test_chapter_9_shows_a_users_own_study(lm, tmp_path, monkeypatch, study):
    write_for_the_model(monkeypatch)
    run = sare.ensure_run(lm, out=tmp_path, n=60, study=study)
    shown = run_in_process(CHAPTER["09"], monkeypatch, out=tmp_path, stored=str(run.path), K=3)
    assert "SmolLM" not in shown and "Of four causes tried" in shown
    assert ("an interval needs 5 questions" in shown) == (study == 1)
    assert ("an untrained model gives" in shown) == (study == 10)
