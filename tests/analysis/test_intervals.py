"""Intervals of learned scores, and AUROC within a question."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks import null_intervals
from sare_utils.analysis.ranking import Ranking
from sare_utils.errors import CannotCompute, SareError


def test_intervals_of_learned_scores_cover_their_training_and_no_more():
    def noise(rng, repeats):
        wrong, questions = np.arange(120) % 2 == 0, np.arange(120)
        # Least squares, which is quick, on five folds that each hold both classes equally.
        scores, features = np.empty((2, 1, 120)), rng.normal(size=(2, 120, 12))
        for own, inputs in zip(scores, features, strict=True):
            for fold in range(5):
                test = questions % 5 == fold
                own[0, test] = inputs[test] @ np.linalg.lstsq(inputs[~test], wrong[~test] - 0.5)[0]
        ranking = Ranking(wrong, dict(enumerate(scores)))
        return {"score": (ranking, 0, None, 0.5), "difference": (ranking, 0, 1, 0)}

    found = null_intervals.simulate(noise, 150)
    assert (found["misses"] <= 0.08).all() and (found["misses, uncorrected"] > 0.1).all()
    assert (found["width over needed"] < 1.3).all()


@pytest.mark.parametrize(("folds", "widening"), [(5, 1.5), (2, 3**0.5)])
def test_only_a_score_from_cross_validation_is_widened(folds, widening):
    rng = np.random.default_rng(0)
    wrong, score = rng.random(200) < 0.5, rng.normal(size=200)
    ranking = Ranking(wrong, {"fixed": score, "learned": score[None]}, folds=folds)
    fixed, learned = ranking.estimate("fixed"), ranking.estimate("learned")
    assert learned.value == fixed.value
    assert learned.high - learned.low == pytest.approx(widening * (fixed.high - fixed.low))


def test_within_a_question_difficulty_is_no_clue():
    rng = np.random.default_rng(0)
    questions = rng.permutation(np.repeat(np.arange(60), 6))
    difficulty = rng.random(60)[questions]
    wrong = rng.random(360) < difficulty
    clue = wrong + rng.integers(0, 3, 360)
    ranking = Ranking(wrong, {"difficulty": difficulty, "clue": clue}, questions)
    within = ranking.within_questions()
    assert ranking.estimate("difficulty").low > 0.7 and set(within.draws("difficulty")) == {0.5}
    mixed = [own for own in (questions == each for each in range(60)) if 0 < wrong[own].sum() < 6]
    expected = [roc_auc_score(wrong[own], clue[own]) for own in mixed]
    found = within.estimate("clue")
    assert found.value == pytest.approx(np.mean(expected))
    assert found.high - found.low == pytest.approx(3.92 * np.std(expected) / len(mixed) ** 0.5, rel=0.1)
    with pytest.raises(SareError, match="no AUPRC"):
        within.estimate("clue", "AUPRC")
    with pytest.raises(CannotCompute, match="10 questions with both"):
        Ranking(wrong, {"clue": clue}).within_questions()
