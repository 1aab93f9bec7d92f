import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, average_precision_score, f1_score, roc_auc_score

import sare_utils as sare
from sare_utils.analysis import detection, paper_protocol, paper_tables
from sare_utils.analysis.bootstrap import holm
from sare_utils.analysis.ranking import METRICS, Ranking
from sare_utils.errors import CannotCompute


def invented(n=200, energy_gap=0.0, seed=0):
    """Traces whose confidence is lower when wrong, and whose energy is lower by `energy_gap`."""
    rng = np.random.default_rng(seed)
    correct, lengths = rng.random(n) < 0.4, rng.integers(1, 7, n)
    confidence = correct + rng.normal(size=n)
    traces = pd.DataFrame({"id": range(n), "correct": correct, "correct_paper": correct, "parsed": True})
    traces = traces.assign(
        n_tokens=30 * lengths,
        **{column: confidence for column, sign in detection.BASELINES.values() if sign < 0},
    )
    steps = pd.DataFrame([(i, t + 1) for i in range(n) for t in range(lengths[i])], columns=["id", "step"])
    steps["energy"] = energy_gap * correct[steps["id"]] + rng.normal(size=len(steps))
    steps["spectrum"] = list(steps["step"].to_numpy()[:, None] + 0.1 * rng.random((len(steps), 4)))
    return traces, steps


def test_the_twelve_features_by_hand():
    steps = pd.DataFrame({"id": ["a"] * 6 + ["b"], "step": [1, 2, 3, 4, 5, 6, 1]})
    steps = steps.assign(energy=[1, 4, 2, 3, 3, 5, 2], state=[1, 2, 1, 2, 2, 3, 1])
    found = sare.trace_features(steps[::-1])
    entropy = stats.entropy([2, 3, 1])
    assert found.loc["a"].tolist() == pytest.approx(
        [3, 3, (10 / 6) ** 0.5, 4, 8 / 5, 1, 1, entropy, 3, 4, 4 / 5, 1 / 2]
    )
    assert found.loc["b"].tolist() == [2, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]


def test_states_are_the_papers_k_means_numbered_by_position():
    steps = invented()[1]
    labels = KMeans(6, n_init=10, random_state=42).fit_predict(np.stack(steps["spectrum"]))
    found = sare.find_states(steps, 6)
    assert adjusted_rand_score(labels, found["state"]) == 1 and (found["state"] == found["step"]).all()
    with pytest.raises(CannotCompute, match="7 different steps"):
        sare.find_states(steps[:3])


def test_transitions_stay_inside_a_trace():
    steps = pd.DataFrame(
        {"id": list("aaabb"), "step": [1, 2, 3, 1, 2], "state": [1, 1, 2, 1, 2], "energy": [1.0, 2, 5, 1, 2]}
    )
    np.testing.assert_allclose(sare.transition_matrix(steps), [[1 / 3, 2 / 3], [np.nan, np.nan]])
    np.testing.assert_allclose(sare.energy_velocities(steps), [[1, 2], [np.nan, np.nan]])
    assert sare.transition_matrix(steps.query("step == 1")).isna().all(axis=None)


@given(st.integers(0, 10**6))
def test_weighted_metrics_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    wrong, score, weights = np.arange(30) % 3 == 0, rng.integers(0, 8, 30), rng.integers(0, 3, 30)
    weights[:2] = 1
    expected = [
        metric(wrong, score, sample_weight=weights) for metric in (roc_auc_score, average_precision_score)
    ]
    ours = [metric(wrong, score, weights[:, None].astype(float)).item() for metric in METRICS.values()]
    assert ours == pytest.approx(expected)


def test_intervals_agree_with_scipys_bootstrap_and_respect_groups():
    rng = np.random.default_rng(0)
    wrong = rng.random(150) < 0.5
    score = wrong + rng.normal(size=150)
    ours = Ranking(wrong, {"s": score}).estimate("s")
    theirs = stats.bootstrap(
        (wrong, score), roc_auc_score, paired=True, n_resamples=600, method="percentile", random_state=0
    )
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval), abs=0.015)
    repeated = Ranking(np.repeat(wrong, 4), {"s": np.repeat(score, 4)}, np.repeat(np.arange(150), 4))
    assert repeated.estimate("s") == pytest.approx(ours)


def test_holm():
    assert list(holm(dict(enumerate([0.01, 0.04, 0.03, 0.9]))).values()) == pytest.approx(
        [0.04, 0.09, 0.09, 0.9]
    )


def test_a_planted_signal_is_found_and_noise_is_not():
    found, noise = (sare.detect(sare.Cases(*invented(300, gap)), sare.Analysis(K=4)) for gap in (1.5, 0))
    assert (
        found.estimate("SARE").low > 0.8
        and found.difference("All baselines + SARE", "All baselines").p < 0.01
    )
    for ranking, name in [(noise, "SARE"), (found, "SARE, shuffled traces")]:
        assert 0.38 < ranking.estimate(name).value < 0.58
    assert noise.estimate("Entropy").low > 0.6  # confidence is turned to mean wrong
    assert noise.estimate("Flag everything", "AUPRC").value == pytest.approx(noise.wrong.mean())


def test_folds_keep_a_question_together_and_fit_states_on_training_traces_only():
    traces, steps = invented()
    analysis = sare.Analysis(K=4, repeats=1)
    cases = sare.Cases(traces.assign(problem_id=traces["id"] // 4), steps, analysis=analysis)
    (fold, *_) = folds = cases.folds()
    assert all(not set(cases.groups[f.train]) & set(cases.groups[f.test]) for f in folds)
    steps["spectrum"] = [
        s * (50 if i in fold.test else 1) for i, s in zip(steps["id"], steps["spectrum"], strict=True)
    ]
    changed = sare.Cases(cases.traces, steps, analysis=analysis).folds()[0].features
    assert changed.iloc[fold.train].equals(fold.features.iloc[fold.train])
    assert not changed.iloc[fold.test].equals(fold.features.iloc[fold.test])


def test_traces_without_an_answer_are_left_out_except_as_published():
    traces, steps = invented()
    traces.loc[:9, "parsed"] = False
    steps = steps[steps["id"] != 20]
    assert len(sare.Cases(traces, steps).wrong) == 189
    assert sare.Cases(traces, steps, every_trace=True).energy_features().shape == (200, 7)
    table = sare.as_published(traces, steps, 4)
    e = table.loc["AUPRC", "Flag everything"]
    assert e == pytest.approx(1 - traces["correct"].mean(), abs=0.03)
    assert table.loc["F1", "Flag everything"] == pytest.approx(2 * e / (1 + e))


def test_the_threshold_maximises_f1():
    rng = np.random.default_rng(0)
    wrong = rng.random(40) < 0.4
    score = wrong + rng.normal(size=40)
    best = max(f1_score(wrong, score >= threshold) for threshold in score)
    assert f1_score(wrong, score >= paper_protocol.best_threshold(wrong, score)) == best


def test_one_class_cannot_be_computed():
    traces, steps = invented()
    with pytest.raises(CannotCompute, match="has 200 and 0"):
        sare.detect(sare.Cases(traces.assign(correct=True), steps))


def test_the_papers_tables():
    assert paper_tables.scores(1, 2, 3).loc[("Gemma-3-4B", "MATH")].tolist() == [
        0.746,
        0.691,
        0.640,
        0.634,
        0.640,
        0.673,
    ]
    assert paper_tables.scores(5, 6, 7).loc[("Phi-4-mini", "GSM8K"), "SARE"] == 0.628
    assert paper_tables.error_rates()["Phi-4-mini", "MuSiQue"] == pytest.approx(0.95)
