"""The statistics behind the verdicts, against independent ones and on runs whose truth is known."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import sare_utils as sare
from sare_utils.analysis import effect_sizes
from sare_utils.analysis.bootstrap import mean_draws, summarise
from sare_utils.analysis.energies import beyond_length, spiked, without_outliers
from sare_utils.analysis.state_words import state_guesses
from sare_utils.beyond import study
from sare_utils.columns import OUTSIZED
from sare_utils.locations import RECORDED
from tests.runs.test_runs import QUICK, forbid
from tests.support import oracle
from tests.support.chapters import real_run


def steps_in_states(seed=0, traces=60):
    rng = np.random.default_rng(seed)
    steps = pd.DataFrame({"id": np.repeat(range(traces), 4), "state": rng.integers(1, 4, 4 * traces)})
    energy = np.array([0, 1.0, 0.5, 0])[steps["state"]] + rng.normal(size=len(steps))
    return steps.assign(problem_id=steps["id"], energy=energy, step=np.tile([1, 2, 3, 4], traces))


@pytest.mark.parametrize("seed", range(3))
def test_the_share_between_is_anovas_eta_squared(seed):
    steps = steps_in_states(seed)
    f = stats.f_oneway(*(own for _, own in steps.groupby("state")["energy"])).statistic
    assert effect_sizes.share_between(steps)[0] == pytest.approx(2 * f / (2 * f + len(steps) - 3))


def test_jumps_and_extremes_by_hand():
    steps = pd.DataFrame({"id": list("aaaabbbcc"), "step": [1, 2, 3, 4, 1, 2, 3, 1, 2]})
    steps = steps.assign(
        problem_id=steps["id"], state=[1, 1, 2, 3, 1, 2, 2, 1, 2], energy=[2.0, 1, 9, 4, 0, 3, 6, 5, 1]
    )
    assert effect_sizes.jump_ratio(steps)[0] == pytest.approx(np.mean([8, 5, 3, 4]) / np.mean([1, 3]))
    by_step, by_state = (effect_sizes.extremes_at_the_ends(steps, by=by) for by in ("step", "state"))
    assert [draws[0] for draws in by_step] == pytest.approx([(0 + 1) / 2, (2 / 4 + 2 / 3) / 2])
    assert [draws[0] for draws in by_state] == pytest.approx([1 / 2, 3 / 4])  # only "a" has a middle
    tied = effect_sizes.extremes_at_the_ends(steps.assign(energy=1.0), by="step")
    np.testing.assert_allclose(*tied)


def test_a_ranges_width_is_numpys_and_shuffling_ignores_a_gap_between_models():
    one, other = steps_in_states(0, 200), steps_in_states(1, 200)
    expected = np.ptp(np.quantile(one["energy"], [0.05, 0.95], method="inverted_cdf"))
    assert effect_sizes.range_width(one)[0] == pytest.approx(expected, rel=0.01)
    near, far = (other.assign(energy=other["energy"] + gap) for gap in (0, 50))
    ratios = [effect_sizes.shuffled_width_ratio(one, steps, "energy") for steps in (near, far)]
    assert ratios[0] == pytest.approx(ratios[1]) and 1.01 < ratios[0] < 1.06


def test_copying_a_traces_steps_does_not_narrow_an_interval():
    steps = steps_in_states()
    copied = pd.concat([steps] * 5, ignore_index=True)
    assert summarise(effect_sizes.share_between(copied)) == pytest.approx(
        summarise(effect_sizes.share_between(steps)), rel=1e-4
    )


def test_length_is_taken_out():
    length = pd.Series(np.arange(4, 60))
    assert beyond_length(1 + np.log(length) ** 2, length).abs().max() < 1e-9


def test_words_add_to_the_count_only_when_they_differ():
    steps = steps_in_states(traces=200).assign(tokens_so_far=lambda table: table["step"])
    worded = steps.assign(text="Step 1: now " + steps["state"].map({1: "gather", 2: "compute", 3: "verify"}))
    assert state_guesses(worded)["by_both"].mean() == 1 > 2 * state_guesses(worded)["by_count"].mean()
    numbered = steps.assign(text="Step " + steps["state"].astype(str))
    assert state_guesses(numbered)["by_both"].mean() < 0.5
    assert state_guesses(numbered.assign(tokens_so_far=steps["state"]))["by_count"].all()


def test_spiked_steps_are_those_with_an_outsized_token():
    steps = sare.load_run(next(RECORDED.glob("*SmolLM2-360M*/gsm8k-*"))).steps
    outsized = steps["norm_ratio"] > OUTSIZED
    assert outsized.sum() > 20 and (spiked(steps["energy"]) != outsized).sum() < 0.1 * outsized.sum()
    assert np.array_equal(without_outliers(steps), steps["energy_trimmed"])
    for lacking in (
        without_outliers(steps.drop(columns="energy_trimmed")),
        without_outliers(steps, sare.Analysis(layers="2:9")),
    ):
        assert lacking.isna().equals(spiked(steps["energy"]))


@pytest.fixture(scope="module")
def real():
    return real_run()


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
