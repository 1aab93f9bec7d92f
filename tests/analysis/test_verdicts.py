"""Each verdict's rule on data whose truth is known, and the words that it can give."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sare_utils as sare
from benchmarks import null_verdicts
from benchmarks.null_verdicts import is_wrong, recorded, simulate, with_energy
from sare_utils.analysis import judging
from sare_utils.analysis.bootstrap import RESAMPLES
from sare_utils.analysis.claims import claims
from sare_utils.analysis.eligibility import COMMONEST_GOLD, eligibility
from sare_utils.analysis.energies import BEYOND_LENGTH, TREATMENTS, WITHOUT_OUTLIERS
from sare_utils.analysis.findings import Finding
from sare_utils.analysis.methods import Method
from sare_utils.store.folder import RunFolder
from tests.analysis.test_analysis import invented
from tests.support.chapters import CHAPTER, run_in_process

N = 400


@pytest.mark.parametrize("key", claims())
def test_a_rule_finds_its_planted_effect_and_not_null_data(key):
    simulations = 2 if claims()[key].evidence == "rankings" else 5
    assert judging.SUPPORTED not in set(simulate(key, simulations, n=N))
    assert simulate(key, 1, planted=True).item() == judging.SUPPORTED


@pytest.mark.parametrize("key", ["phases", "extremes"])
def test_an_effect_of_length_alone_is_named(key):
    assert set(simulate(key, 3, make=null_verdicts.length_alone)) <= set(judging.DEPENDS)


def verdict(key, *runs):
    return sare.verdicts(runs, only=[key]).iloc[0]


def test_an_effect_that_spikes_hide_depends_on_outliers():
    run, rng = recorded(N), np.random.default_rng(0)
    steps = run.steps.assign(n_tokens=rng.permutation(run.steps["n_tokens"]))
    energy = (steps["step"] == 1) + 0.3 * rng.normal(size=len(steps)) + 40 * (rng.random(len(steps)) < 0.03)
    found = verdict("non_uniform", with_energy(replace(run, steps=steps), energy))
    assert found["verdict"] == judging.OUTLIERS and found["margin_high"] < 0
    assert "clearly holds on ranks" in found["note"]


def test_an_effect_that_is_only_length_depends_on_length():
    run = recorded(N)
    last = run.steps.groupby("id").tail(1).set_index("id")["n_tokens"]
    run = replace(run, traces=run.traces.assign(correct=run.traces["id"].map(last) > last.median()))
    noise = np.random.default_rng(0).normal(0, 0.01, len(run.steps))
    found = verdict("low_endings", with_energy(run, np.log(run.steps["n_tokens"]) + noise))
    assert found["verdict"] == judging.LENGTH and found["value"] > 0.9


def test_models_are_never_pooled_and_a_split_among_datasets_is_named():
    run = recorded(N)
    noise = np.random.default_rng(0).normal(size=len(run.steps))
    less, more = (with_energy(run, noise + shift * is_wrong(run)) for shift in (-1, 1))
    two_models = sare.verdicts([less, replace(more, model="b", model_title="b")], only=["low_endings"])
    assert two_models["verdict"].tolist() == [judging.SUPPORTED, judging.AGAINST]
    found = verdict("low_endings", less, replace(more, dataset="math", dataset_title="MATH"))
    assert found[["verdict", "runs", "runs_for", "runs_against"]].tolist() == [judging.DATASET, 2, 1, 1]
    assert "holds on GSM8K, and fails on MATH" in found["note"]


def test_the_kinder_of_two_readings_pays_for_the_choice():
    noise = np.append(0, np.random.default_rng(0).normal(size=RESAMPLES))

    def reading(z):
        return {"energy": Finding(z + noise, 0 * noise)}

    def kindest(**readings):
        return judging.readings_of({recorded(N): readings}, allowance=0)[0]

    assert kindest(a=reading(2.1)).verdict == judging.SUPPORTED
    chosen = kindest(b=reading(-5), a=reading(2.1))
    assert (chosen.name, chosen.verdict, chosen.level) == ("a", judging.OPEN, 0.975)


def test_a_run_that_guesses_or_copies_gives_no_verdict():
    run = recorded(N)
    assert not eligibility(run).objection
    guessing = replace(run, traces=run.traces.assign(correct=np.arange(N) < 16))
    recital = "So we subtract the number of apples eaten from the initial number."
    responses = run.traces["response"].where(np.arange(N) % 4 > 0, recital)
    copying = replace(run, traces=run.traces.assign(response=responses))
    assert eligibility(copying).copying == pytest.approx(0.25, abs=0.01)
    for unfit, cause in ((guessing, "not clearly above guessing"), (copying, "copies the worked example")):
        found = verdict("scale", unfit)
        assert found["verdict"] == judging.UNTESTABLE and cause in found["note"]
    assert verdict("scale", run, replace(guessing, dataset="math"))["runs"] == 1


@pytest.mark.parametrize(
    ("columns", "guessing"),
    [
        ({"kind": "choice", "gold": list("ABCDEFGHIJ") * (N // 10), "choices": [list("ab")] * N}, 0.5),
        ({"kind": "boolean", "gold": ["yes", "yes", "Yes", "no"] * (N // 4)}, 0.75),
    ],
)
def test_guessing_on_ones_own_questions(columns, guessing):
    run = recorded(N)
    assert eligibility(replace(run, dataset="mine", traces=run.traces.assign(**columns))).guessing == guessing


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMONEST_GOLD)
def test_the_commonest_golds_are_the_benchmarks(name, real_data):
    golds = sare.load_problems(f"{name}={real_data}/benchmarks/{name}.jsonl", n=10**5)["gold"].astype(str)
    share = golds.str.casefold().value_counts(normalize=True).max()
    assert share == pytest.approx(COMMONEST_GOLD[name], abs=0.0005)


def test_treated_cases_keep_their_states_and_lose_spikes_or_length():
    traces, steps = invented()
    steps.loc[0, "energy"] = 1000
    cases = sare.Cases(traces, steps, analysis=sare.Analysis(K=3, repeats=1))
    tamed, level = cases.treated(WITHOUT_OUTLIERS), cases.treated(BEYOND_LENGTH)
    assert np.array_equal(tamed.states(), cases.states()[1:])
    assert tamed.folds()[0].features["range"].max() < 10 < cases.folds()[0].features["range"].max()
    features, length = level.folds()[0].features, np.log(traces["n_tokens"])
    assert features.corrwith(length).abs().max() < 1e-6
    assert cases.folds()[0].features["state_revisits"].corr(length) > 0.5
    assert not level.baselines()[Method.TOKEN_COUNT].any()
    with pytest.raises(sare.SareError, match=", ".join(TREATMENTS)):
        cases.treated("ranks")
    with pytest.raises(sare.SareError, match="There is no claim zeros"):
        sare.verdicts(recorded(N), only=["zeros"])


@pytest.mark.slow
def test_chapter_4_sees_through_a_gap_that_is_only_the_questions_difficulty(tmp_path, monkeypatch):
    run, rng = recorded(N), np.random.default_rng(0)
    question, sample = np.divmod(np.arange(N), 8)
    ids = pd.Series([f"q{q}-0" + f"-{s}" * (s > 0) for q, s in zip(question, sample.tolist(), strict=True)])
    ease = rng.random(N // 8)[question]
    traces = run.traces.assign(id=ids, problem_id=ids.str.split("-").str[0], correct=rng.random(N) < ease)
    owner = pd.Index(run.traces["id"]).get_indexer(run.steps["id"])
    energy = 1 + ease[owner] + rng.normal(0, 0.05, len(owner))
    folder = RunFolder(tmp_path / "run")
    folder.put("traces", traces.assign(sample=sample))
    folder.put("steps", run.steps.drop(columns="state").assign(id=ids.to_numpy()[owner], energy=energy))
    (folder.path / "manifest.json").write_text(json.dumps(run.manifest))
    shown = run_in_process(CHAPTER["04"], monkeypatch, stored=str(folder.path), out=tmp_path)
    found = pd.read_csv(tmp_path / "tables/04_profiles/within_questions.csv").iloc[0]
    assert found["any two traces, low"] > 0.7 and "does not clearly tell a wrong trace" in shown
    assert found["two traces of one question, low"] < 0.5 < found["two traces of one question, high"]


@pytest.mark.slow
def test_chapter_4_says_what_traces_of_one_step_cannot_test(tmp_path, monkeypatch):
    run, folder = recorded(N), RunFolder(tmp_path / "run")
    folder.put("traces", run.traces)
    folder.put("steps", run.steps.drop(columns="state").query("step == 1"))
    (folder.path / "manifest.json").write_text(json.dumps(run.manifest))
    shown = run_in_process(CHAPTER["04"], monkeypatch, stored=str(folder.path), out=tmp_path)
    assert "It needs a run with 40 measured traces of three steps" in shown
