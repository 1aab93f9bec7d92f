"""The energy, the features and the clusterer as arguments, and runs that are told apart by what they are."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.tree import DecisionTreeClassifier

import sare_utils as sare
from sare_utils.analysis.energies import with_energy
from sare_utils.analysis.features import paper_features
from sare_utils.analysis.judging import UNTESTABLE
from sare_utils.beyond.rivals import is_design_run
from sare_utils.store.comparing import told_apart
from tests.analysis.test_analysis import invented
from tests.beyond.test_detector import rows
from tests.support.chapters import real_run

QUICK = sare.Analysis(K=3, repeats=1)


def sare_scores(traces, steps, analysis=QUICK, **choices):
    return sare.detect(sare.Cases(traces, steps), analysis, controls=False, **choices).scores["SARE"]


def test_layers_and_energy_apply_outside_a_notebook_and_only_once():
    run = real_run(150)
    by_hand = run.steps.assign(energy=[profile[1:4].sum() for profile in run.steps["depth_profile"]])
    expected, part = sare_scores(run.traces, by_hand), QUICK.using(layers="2:5")
    assert not np.allclose(expected, sare_scores(run.traces, run.steps), atol=0.01)
    for steps in (run.steps, with_energy(run.steps, part)):
        np.testing.assert_allclose(sare_scores(run.traces, steps, part), expected, atol=1e-5)
    named = run.steps.assign(mine=by_hand["energy"])
    np.testing.assert_allclose(sare_scores(run.traces, named, QUICK.using(energy="mine")), expected)
    assert sare.as_published(run.traces, named, analysis=QUICK.using(energy="mine")).equals(
        sare.as_published(run.traces, by_hand, 3)
    )
    assert f"energy {by_hand['energy'][0]:.2f}" in sare.view(run, analysis=part).data


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"energy": "energy_unit"}, r"sare\.add_energies\(run\)"),
        ({"energy": "enrgy"}, "The stored energies are"),
        ({"energy": "spectrum"}, "no energy named spectrum"),
        ({"energy": "energy_debiased", "layers": "2:3"}, "whole depth"),
        ({"clusterer": GaussianMixture}, r"such as GaussianMixture\(\)"),
        ({"clusterer": AgglomerativeClustering()}, "fit and predict"),
        ({"features": lambda steps: 1.0}, "dict of numbers"),
        ({"features": lambda steps: {"a": "text"}}, "one number under each name"),
        ({"features": lambda steps: {"spread": steps["energy"].std()}}, "spread is missing or not finite"),
    ],
)
def test_a_bad_choice_names_its_cause(choices, cause):
    with pytest.raises(sare.SareError, match=cause):
        sare_scores(*invented(60), QUICK.using(**choices))


def test_own_features_replace_the_papers():
    traces, steps = invented()
    np.testing.assert_allclose(
        sare_scores(traces, steps, features=paper_features), sare_scores(traces, steps)
    )
    steps["hint"] = traces["correct"].to_numpy()[steps["id"]]
    chances = sare_scores(traces, steps, features=lambda own: {"hint": own["hint"].iloc[0]})
    assert ((chances[0] > 0.5) != traces["correct"]).all()


def test_own_estimators_are_used_seeded_and_left_unfitted():
    run, mixture = real_run(150), GaussianMixture(3)
    spectra = np.stack(run.steps["spectrum"]).astype(float)
    expected = GaussianMixture(3, random_state=42).fit(spectra).predict(spectra)
    states = sare.find_states(run.steps, clusterer=mixture)
    assert adjusted_rand_score(expected, states["state"]) == 1 and not hasattr(mixture, "means_")
    assert states.groupby("state")["step"].agg(lambda own: own.mode()[0]).is_monotonic_increasing
    default = sare_scores(run.traces, run.steps)
    assert not np.allclose(sare_scores(run.traces, run.steps, clusterer=mixture), default, atol=0.01)
    stump = QUICK.using(classifier=DecisionTreeClassifier(max_depth=1))
    assert len(np.unique(sare_scores(run.traces, run.steps, stump))) <= 2 * QUICK.folds


def test_another_value_for_each_step_is_matched_by_its_index():
    traces, steps = invented()
    traces.loc[3, "parsed"] = False
    cases = sare.Cases(traces, steps)
    for energy in (steps["energy"], steps["energy"][::-1], cases.steps["energy"]):
        assert np.array_equal(cases.energy_features(energy), cases.energy_features())
    for energy in (steps["energy"][:-1], steps["energy"].to_numpy()):
        with pytest.raises(sare.SareError, match="index"):
            cases.energy_features(energy)


def test_runs_are_known_by_their_model_and_dataset_and_not_by_their_labels():
    run = real_run(60)
    base, tuned = (replace(run, model=f"/m/{name}/final", model_title="final") for name in ("base", "tuned"))
    runs = [base, tuned, replace(tuned, dataset="other", dataset_title="other")]
    found = sare.verdicts(runs, QUICK, only=["model_ranges"]).set_index("model")["verdict"]
    assert found.index.tolist() == ["base-final", "tuned-final"] and UNTESTABLE not in set(found)

    design = replace(run, model="HuggingFaceTB/SmolLM2-1.7B-Instruct", dataset="gsm8k")
    colder = run.manifest | {"generation": run.manifest["generation"] | {"temperature": 0.2}}
    twins = told_apart([design, replace(design, manifest=colder)])
    assert all(map(is_design_run, twins)) and twins[1].dataset_title.endswith("(temperature 0.2)")


def test_what_measure_returns_works_wherever_a_run_does(lm):
    table = pd.DataFrame(rows(70, 0)).rename(columns={"is_correct": "correct"})
    result, ungraded = sare.measure(lm, table), sare.measure(lm, table[:4].drop(columns="correct"))
    found = sare.verdicts(result, QUICK).set_index("key")
    assert found.columns[:7].tolist() == ["model", "claim", "value", "low", "high", "control", "verdict"]
    assert found.loc["against_confidence", "value"] > 0.7
    assert sare.as_published(result.traces, result.steps, 3).loc["AUPRC", "SARE"] > 0.6
    assert "Not graded" in sare.view(ungraded, 2).data and len(sare.measured_steps(ungraded)) == 8
    assert set(sare.verdicts(ungraded, QUICK)["verdict"]) == {UNTESTABLE}
    detector = sare.fit_detector(result, k=3)
    assert ((detector.p_wrong(ungraded) < 0.5) == table["correct"][:4]).all()
    assert set(detector.with_states(ungraded)["state"]) <= {1, 2, 3}
    with pytest.raises(sare.SareError, match="step mode"):
        detector.p_wrong(sare.measure(lm, table[:2], steps="lines"))
