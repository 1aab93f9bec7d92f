"""The statistics behind the verdicts, against independent ones and on runs whose truth is known."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import f1_score

import sare_utils as sare
from sare_utils.analysis import effect_sizes, verdicts
from sare_utils.analysis.bootstrap import mean_draws, summarise
from sare_utils.analysis.energies import beyond_length
from sare_utils.analysis.paper_protocol import Protocol
from sare_utils.analysis.state_words import state_guesses
from sare_utils.beyond import study
from tests.analysis.test_analysis import invented
from tests.runs.test_runs import QUICK, forbid
from tests.support import oracle
from tests.support.chapters import real_run


def steps_in_states(seed=0, traces=60):
    rng = np.random.default_rng(seed)
    steps = pd.DataFrame({"id": np.repeat(range(traces), 4), "state": rng.integers(1, 4, 4 * traces)})
    energy = np.array([0, 1.0, 0.5, 0])[steps["state"]] + rng.normal(size=len(steps))
    return steps.assign(problem_id=steps["id"], energy=energy, step=np.tile([1, 2, 3, 4], traces))


@pytest.mark.parametrize("seed", range(3))
def test_the_share_between_states_is_anovas_eta_squared(seed):
    steps = steps_in_states(seed)
    f = stats.f_oneway(*(own for _, own in steps.groupby("state")["energy"])).statistic
    assert effect_sizes.share_between_states(steps)[0] == pytest.approx(2 * f / (2 * f + len(steps) - 3))
    assert effect_sizes.extremes_at_the_ends(steps.assign(energy=steps["state"]))[0] == 1
    assert (
        effect_sizes.extremes_at_the_ends(steps.assign(energy=steps["state"].map({1: 0, 2: 9, 3: 1})))[0]
        == 0.5
    )


def test_a_small_last_state_holds_an_extreme_more_often_by_chance():
    energy = np.random.default_rng(0).normal(size=2000)
    even, uneven = np.arange(2000) % 5, np.where(np.arange(2000) < 5, 4, np.arange(2000) % 4)
    chances = [
        effect_sizes.extremes_by_chance(pd.DataFrame({"state": s, "energy": energy})) for s in (even, uneven)
    ]
    assert chances == pytest.approx([2 / 5, (0.9 + 1.1 / 4) / 2], abs=0.07)


def test_copying_a_traces_steps_does_not_narrow_an_interval():
    steps = steps_in_states()
    copied = pd.concat([steps] * 5, ignore_index=True)
    assert summarise(effect_sizes.share_between_states(copied)) == pytest.approx(
        summarise(effect_sizes.share_between_states(steps)), rel=1e-4
    )


def test_length_is_taken_out():
    length = pd.Series(np.arange(4, 60))
    assert beyond_length(1 + np.log(length) ** 2, length).abs().max() < 1e-9


def test_words_tell_a_state_only_when_they_differ():
    steps = steps_in_states().assign(tokens_so_far=lambda table: table["step"])
    worded = steps.assign(text="Step 1: now " + steps["state"].map({1: "gather", 2: "compute", 3: "verify"}))
    assert state_guesses(worded)["by_words"].mean() == 1 > 2 * state_guesses(worded)["by_count"].mean()
    counted = steps.assign(text="Step " + steps["state"].astype(str), tokens_so_far=steps["state"])
    assert state_guesses(counted)["by_words"].mean() < 0.5 and state_guesses(counted)["by_count"].all()


def test_f1s_draws_start_with_f1():
    split = Protocol(*invented(), sare.Analysis(K=4)).split()
    flags = split.flags(split.scores["Entropy"])
    assert split.f1_draws("Entropy")[0] == pytest.approx(f1_score(split.wrong[split.test], flags))


@pytest.fixture(scope="module")
def real():
    return real_run()


def judged(*runs):
    """By claim, the verdict on all the runs."""
    table = sare.verdicts(runs, sare.Analysis(repeats=1))
    return {row.key: row for row in table.itertuples()}


def test_shuffled_labels_of_a_real_run_give_chance(real):
    rankings = []
    for seed in range(3):
        labels = np.random.default_rng(seed).permutation(real.traces["correct"])
        cases = sare.Cases(real.traces.assign(correct=labels), real.steps)
        rankings.append(sare.detect(cases, sare.Analysis(repeats=1)))
    for name in rankings[0].scores:
        assert mean_draws(ranking.draws(name) for ranking in rankings)[0] == pytest.approx(0.5, abs=0.04), (
            name
        )


@pytest.mark.parametrize(("shift", "word"), [(-1, verdicts.SUPPORTED), (1, verdicts.AGAINST)])
def test_a_signal_planted_in_a_real_run_is_found_and_judged(real, shift, word):
    labels = np.random.default_rng(0).permutation(real.traces["correct"])
    in_wrong = real.steps["id"].isin(real.traces["id"][~labels])
    steps = real.steps.assign(energy=real.steps["energy"] + shift * in_wrong * real.steps["energy"].std())
    found = judged(replace(real, traces=real.traces.assign(correct=labels), steps=steps))
    assert found["low_endings"].verdict == word
    assert found["against_confidence"].verdict == verdicts.SUPPORTED
    assert found["against_confidence"].low > 0.8
    assert found["model_ranges"].verdict == found["zeros"].verdict == verdicts.UNTESTABLE


def test_an_effect_that_is_only_length_is_partly_supported(real):
    last = real.steps.groupby("id").tail(1).set_index("id")["n_tokens"]
    traces = real.traces.assign(correct=real.traces["id"].map(last) > last.median())
    noise = np.random.default_rng(0).normal(0, 0.01, len(real.steps))
    run = replace(real, traces=traces, steps=real.steps.assign(energy=np.log(real.steps["n_tokens"]) + noise))
    assert judged(run)["low_endings"].verdict == verdicts.PARTLY


def test_models_differ_only_against_a_control_that_could_win(real):
    def scaled(factor, model, dataset):
        steps = real.steps.assign(energy=factor * real.steps["energy"])
        return replace(
            real, model=model, model_title=model, dataset=dataset, dataset_title=dataset, steps=steps
        )

    def verdict(*runs):
        return sare.verdicts([scaled(*run) for run in runs], only=["model_ranges"]).iloc[-1]

    two_models = (1, "a", "x"), (2, "b", "x")
    assert verdict(*two_models)["verdict"] == verdicts.UNTESTABLE
    assert verdict(*two_models, (3, "a", "y"))["verdict"] == verdicts.AGAINST
    found = verdict(*two_models, (1.1, "a", "y"))
    assert found["verdict"] == verdicts.SUPPORTED
    assert (found["value"], found["control"]) == pytest.approx((2, 1.1))


def test_the_economies_match_the_oracle():
    states = torch.randn(8, 6, 5, generator=torch.manual_seed(0)).cumsum(1)
    found, layers = study.economies(states), states.double().numpy().transpose(1, 0, 2)
    for stride, kept in {2: [0, 2, 4, 5], 4: [0, 4, 5], 8: [0, 5]}.items():
        expected = sum(1 - oracle.cka(a, b) for a, b in pairwise(layers[kept]))
        assert found[f"stride_{stride}"] == pytest.approx(expected, rel=1e-4)

    def hsic(x, y):
        """Song et al.'s unbiased estimator for 4 tokens, but for a constant factor."""
        k, m = (g - np.diag(g.diagonal()) for g in (x @ x.T, y @ y.T))
        return np.trace(k @ m) + k.sum() * m.sum() / 6 - (k @ m).sum()

    batches = torch.randperm(8, generator=torch.manual_seed(0)).numpy().reshape(2, 4)
    sums = [
        [sum(hsic(x[rows], y[rows]) for rows in batches) for x, y in ((a, b), (a, a), (b, b))]
        for a, b in pairwise(layers)
    ]
    assert found["batch_4"] == pytest.approx(sum(1 - ab / (aa * bb) ** 0.5 for ab, aa, bb in sums), rel=1e-3)
    assert found["batch_16"] == pytest.approx(sum(1 - sare.cka(*p, True) for p in pairwise(layers)), rel=1e-4)


def test_a_study_reads_the_runs_own_steps_once(tiny_folder, tmp_path, monkeypatch):
    run = sare.ensure_run(tiny_folder, out=tmp_path, study=3, **QUICK)
    both = run.extra("study").merge(run.steps, on=["id", "step"], suffixes=("", "_run"))
    assert set(both["id"]) == set(run.traces["id"][:3])
    np.testing.assert_allclose(both["energy"], both["energy_run"], rtol=1e-4)
    assert 0 < (both["energy_bfloat16"] / both["energy"] - 1).abs().max() < 0.1
    example = run.extra("example")
    terms = [1 - oracle.cka(np.stack(a), np.stack(b)) for a, b in pairwise(example["states"])]
    assert sum(terms) == pytest.approx(example["energy"][0], rel=1e-3)
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    sare.ensure_run(tiny_folder, out=tmp_path, study=2, **QUICK)
