"""How often each verdict's rule says "Supported" of null data: python -m benchmarks.null_verdicts

The data is SmolLM2-1.7B's recorded run on GSM8K, with what a claim is about dealt at random.
Each rule is then given data with its effect planted.
"""

import argparse
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

import sare_utils as sare
from benchmarks.common import main_run
from sare_utils.analysis.claims import claims
from sare_utils.analysis.judging import DEPENDS, SUPPORTED
from sare_utils.analysis.state_words import state_guesses
from sare_utils.analysis.verdicts import Evidence, judge

QUICK = sare.Analysis(repeats=1, clusterer=KMeans(7, n_init=1))


@cache
def recorded(n):
    """The run, with its steps' reasoning states, and with outliers left to be found from energy alone."""
    run = sare.load_run(main_run("gsm8k").path, n)
    steps = sare.find_states(run.steps.dropna(subset="energy"))
    return replace(run, steps=steps.drop(columns="energy_trimmed", errors="ignore"))


def with_energy(run, energy):
    return replace(run, steps=run.steps.assign(energy=np.asarray(energy, float)))


def standard(values):
    values = np.asarray(values, float)
    return (values - values.mean()) / values.std()


def noise(run, rng):
    """Real energies, spikes and all, drawn at random."""
    return standard(run.steps["energy"])[rng.integers(len(run.steps), size=len(run.steps))]


def is_wrong(run):
    return run.steps["id"].map(run.traces.set_index("id")["correct"]).eq(False).to_numpy()


def non_uniform(run, rng, planted):
    """The null data lies on the bar."""
    share = 0.3 if planted else claims()["non_uniform"].allowance
    of_state = standard(run.steps["state"] % 2)
    return [with_energy(run, share**0.5 * of_state + (1 - share) ** 0.5 * rng.normal(size=len(of_state)))]


def phases(run, rng, planted):
    return [with_energy(run, noise(run, rng) + planted * (run.steps["state"] % 2))]


def roles(run, rng, planted):
    """The words of one step in three name its state, or none do."""
    names = run.steps["state"].map(lambda state: " role" + "x" * state)
    told = planted & (rng.random(len(names)) < 1 / 3)
    return [
        replace(run, steps=run.steps.assign(text=rng.permutation(run.steps["text"]) + names.where(told, "")))
    ]


def extremes(run, rng, planted):
    step = run.steps["step"]
    high_then_low = (step == 1).astype(int) - (step == step.groupby(run.steps["id"]).transform("max"))
    return [with_energy(run, noise(run, rng) + planted * high_then_low)]


def low_endings(run, rng, planted):
    return [with_energy(run, noise(run, rng) - planted * 0.5 * is_wrong(run))]


def model_ranges(run, rng, planted):
    """Two halves of one model's traces, as two models."""
    halves = np.array_split(rng.permutation(run.traces["id"]), 2)
    models = []
    for name, ids, factor in zip("ab", halves, (1, 1 + planted), strict=True):
        traces, steps = (table[table["id"].isin(ids)] for table in (run.traces, run.steps))
        half = replace(run, model=name, model_title=name, traces=traces, steps=steps)
        models.append(with_energy(half, factor * steps["energy"]))
    return models


def scale(run, rng, planted):
    return [with_energy(run, 2 + planted + 0.2 * noise(run, rng))]


def against_confidence(run, rng, planted):
    """Energy and confidence each hold a clue of their own. In the null data they are equally good.

    Learning its clue costs SARE about the 0.02 that it is allowed.
    """
    traces = run.traces.assign(correct=rng.permutation(run.traces["correct"]))
    wrong = traces["correct"].eq(False).to_numpy()
    confidence = rng.normal(size=len(wrong)) - 0.8 * wrong
    columns = ["mean_logprob", "neg_entropy", "neg_perplexity", "self_certainty"]
    run = replace(run, traces=traces.assign(**dict.fromkeys(columns, confidence)))
    clue = pd.Series(rng.normal(size=len(wrong)) - (1.6 if planted else 0.8) * wrong, traces["id"])
    return [with_energy(run, run.steps["id"].map(clue) + 0.1 * rng.normal(size=len(run.steps)))]


def beyond_surface(run, rng, planted):
    """Grades are dealt among traces of like confidence. Energy follows confidence, or also the grade."""
    alike = pd.qcut(run.traces["neg_entropy"], 10, labels=False)
    traces = run.traces.assign(correct=run.traces.groupby(alike)["correct"].transform(rng.permutation))
    run = replace(run, traces=traces)
    confidence = standard(run.steps["id"].map(traces.set_index("id")["neg_entropy"]))
    return [with_energy(run, noise(run, rng) + 0.3 * confidence - planted * is_wrong(run))]


def length_alone(run, rng, planted):
    """Real energies, dealt among the steps of equal length. A rule may say "depends", and never more."""
    return [with_energy(run, run.steps.groupby("n_tokens")["energy"].transform(rng.permutation))]


def evidence_of(run, kind):
    """The steps keep their reasoning states, which an energy or a word does not change."""
    if kind == "rankings":
        return Evidence(run, QUICK).rankings
    steps = sare.measured_steps(run)
    return state_guesses(steps) if kind == "guesses" else steps


def simulate(key, simulations, planted=False, n=800, make=None):
    """The verdicts that the claim with that `key` gets in so many simulations of `n` traces."""
    words = []
    for seed in range(simulations):
        runs = (make or DATA[key])(recorded(n), np.random.default_rng(seed), planted)
        words.append(judge(key, runs, lambda run: evidence_of(run, claims()[key].evidence))[0].verdict)
    return pd.Series(words)


DATA = {
    make.__name__: make
    for make in (
        non_uniform,
        phases,
        roles,
        extremes,
        low_endings,
        model_ranges,
        scale,
        against_confidence,
        beyond_surface,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=200)
    count = parser.parse_args().simulations
    print(f"{'claim':20}{'null: supported':>18}{'null: depends':>16}{'planted: supported':>21}")
    for key in claims():
        null, planted = simulate(key, count, False), simulate(key, max(1, count // 10), True)
        shares = null.eq(SUPPORTED).mean(), null.isin(DEPENDS).mean(), planted.eq(SUPPORTED).mean()
        print(f"{key:20}{shares[0]:18.1%}{shares[1]:16.1%}{shares[2]:21.1%}", flush=True)
    for key in ("non_uniform", "phases", "extremes"):
        null = simulate(key, count, make=length_alone)
        print(
            f"{key + ', length':20}{null.eq(SUPPORTED).mean():18.1%}{null.isin(DEPENDS).mean():16.1%}",
            flush=True,
        )
