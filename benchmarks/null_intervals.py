"""How often the 95% intervals of learned scores miss a known truth: python -m benchmarks.null_intervals

Each case is judged twice: as the book does, and by resampling the out-of-fold scores alone.
"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

import sare_utils as sare
from benchmarks.common import main_run
from sare_utils.analysis.bootstrap import summarise
from sare_utils.analysis.detection import papers_classifier, stratified_splits
from sare_utils.analysis.ranking import Ranking

FOLDS = 5


@cache
def recorded(dataset):
    """The real labels, the 12 features and the five baselines of one of SmolLM2-1.7B's runs."""
    run = main_run(dataset)
    cases = sare.Cases(run.traces, run.steps)
    baselines = np.column_stack(list(cases.baselines().values()))
    return cases.wrong, cases.features(cases.states()).to_numpy(), baselines


def out_of_fold(wrong, inputs, questions, repeats):
    scores = np.empty((repeats, len(wrong)))
    for repeat in range(repeats):
        for train, test in stratified_splits(wrong, questions, FOLDS, seed=repeat):
            classifier = papers_classifier().fit(inputs[train], wrong[train])
            scores[repeat, test] = classifier.predict_proba(inputs[test])[:, 1]
    return scores


def shuffled_features(rng, repeats, dataset="gsm8k"):
    """Real features, dealt to the traces at random."""
    wrong, features, baselines = recorded(dataset)
    one, other = rng.permutation(features), rng.permutation(features)
    inputs = {"one": one, "other": other}
    inputs |= {f"baselines and {name}": np.hstack([baselines, rows]) for name, rows in inputs.items()}
    questions = np.arange(len(wrong))
    scores = {name: out_of_fold(wrong, rows, questions, repeats) for name, rows in inputs.items()}
    ranking = Ranking(wrong, scores | {"fixed": rng.permutation(baselines[:, 0])}, questions, FOLDS)
    return {
        "score": (ranking, "one", None, 0.5),
        "learned minus learned": (ranking, "one", "other", 0),
        "learned minus fixed": (ranking, "one", "fixed", 0),
        "two additions to the baselines": (ranking, "baselines and one", "baselines and other", 0),
    }


def several_samples(rng, repeats):
    """100 questions of unequal difficulty, 8 traces each, and noise that a question's traces share."""
    questions = np.repeat(np.arange(100), 8)
    wrong = rng.random(800) < expit(2 * rng.normal(size=100))[questions]
    noise = rng.normal(size=(100, 12))[questions] + rng.normal(size=(800, 12))
    ranking = Ranking(wrong, {"noise": out_of_fold(wrong, noise, questions, repeats)}, questions, FOLDS)
    return {
        "score": (ranking, "noise", None, 0.5),
        "score within a question": (ranking.within_questions(), "noise", None, 0.5),
    }


def real_signal(rng, repeats):
    """One of 12 features tells wrong from right. The truth is the mean over all the simulations."""
    wrong, questions = rng.random(800) < 0.5, np.arange(800)
    features = rng.normal(size=(800, 12)) + np.outer(wrong, np.eye(12)[0]) * 0.8
    scores = {"learned": out_of_fold(wrong, features, questions, repeats), "fixed": features[:, 0]}
    ranking = Ranking(wrong, scores, questions, FOLDS)
    return {
        "score": (ranking, "learned", None, None),
        "learned minus fixed": (ranking, "learned", "fixed", None),
    }


def both_intervals(ranking, name, other):
    def draws(key):
        return 0.0 if key is None else ranking.draws(key)

    def unwidened(key):
        if key is None:
            return 0.0
        rows = dict(enumerate(np.atleast_2d(ranking.scores[key])))
        plain = type(ranking)(ranking.wrong, rows, ranking.groups)
        return np.mean([plain.draws(row) for row in rows], axis=0)

    return summarise(draws(name) - draws(other)), summarise(unwidened(name) - unwidened(other))


def simulate(design, simulations, repeats=3, **options):
    """A row for each case: the share of intervals that miss, and their width over the one that is needed."""
    found = {}
    for seed in range(simulations):
        for case, (*compared, truth) in design(np.random.default_rng(seed), repeats, **options).items():
            found.setdefault((case, truth), []).append(both_intervals(*compared))
    rows = {}
    for (case, truth), estimates in found.items():
        values, lows, highs, _ = np.transpose(estimates, (2, 1, 0))
        truth = values.mean() if truth is None else truth
        misses = ((truth < lows) | (highs < truth)).mean(axis=1)
        needed = 2 * np.quantile(np.abs(values[0] - truth), 0.95)
        width = (highs - lows)[0].mean() / needed
        rows[case] = {"misses": misses[0], "misses, uncorrected": misses[1], "width over needed": width}
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=200)
    count = parser.parse_args().simulations
    tables = {
        "shuffled features": simulate(shuffled_features, count),
        "the same on CSQA, one repeat": simulate(shuffled_features, count, repeats=1, dataset="csqa"),
        "8 samples, one repeat": simulate(several_samples, count, repeats=1),
        "a real signal, one repeat": simulate(real_signal, count, repeats=1),
    }
    print(pd.concat(tables).round(3).to_string())
