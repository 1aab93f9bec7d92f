"""Agreement among a question's answers, and the choice of one."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from sare_utils.beyond import voting


def answering(answers, **columns):
    return pd.DataFrame({"problem_id": "q", "id": range(len(answers)), "answer": answers, **columns})


@pytest.mark.parametrize(
    ("answers", "chances", "plain", "weighted"),
    [
        (["7", "5", "5"], [0.1, 0.9, 0.9], 1, 0),
        (["7", "5", "3"], [0.9, 0.1, 0.5], 0, 1),
        (["7", "5", "5"], [0.5, 0.6, 0.4], 1, 2),
        (["7", "5", "5"], [0.1, np.nan, np.nan], 1, 0),
        (["7", "5", "5"], [0.6, np.nan, np.nan], 1, 1),
        (["", "", "7"], [0.1, 0.1, np.nan], 2, 2),
        (["", "", ""], [0.1, 0.1, 0.1], 0, 0),
    ],
)
def test_the_trace_that_is_chosen(answers, chances, plain, weighted):
    chosen = voting.best_answers(answering(answers)), voting.best_answers(answering(answers), chances)
    assert [best["id"].item() for best in chosen] == [plain, weighted]


@pytest.mark.parametrize(
    ("kind", "answers", "first"),
    [
        ("number", ["$18.00", "", "19", "18"], [0, 1, 2, 0]),
        (None, ["1,000", "B", "1000", "b"], [0, 1, 0, 1]),
        ("math", [r"\frac{1}{2}", "0.5", "2"], [0, 0, 2]),
        ("text", ["The Hague", "Paris", "the hague"], [0, 1, 0]),
    ],
)
def test_answers_agree_as_the_grader_would_have_it(kind, answers, first):
    assert voting.same_answers(answering(answers, kind=kind)).tolist() == [answers[at] for at in first]


def test_agreement_by_hand():
    traces = pd.concat(
        [
            answering(["18", "$18", "20", "20"], parsed=[True, True, True, False]),
            answering(["18"]).assign(problem_id="alone"),
        ]
    )
    found = voting.with_agreement(traces, [0.5, 0.25, 0.5, 0.9, 0.123])
    # The odds of being right are 1, 3 and 1. The fourth has no final answer, so no vote.
    np.testing.assert_allclose(found, [1 - 4 / 6, 1 - 4 / 6, 1 - 1 / 6, 0.9, 0.123])
    assert voting.with_agreement(traces, [np.nan, 0.5, 0.5, 0.5, np.nan]).isna().tolist() == [1, 0, 0, 0, 1]


def test_a_declined_trace_never_votes_with_better_than_even_odds():
    traces = answering(["18", "20"])
    assert voting.with_agreement(traces, [0.01, np.nan])[0] == pytest.approx(1 - 99 / 101)
    assert voting.with_agreement(traces, [0.8, np.nan])[0] == pytest.approx(1 - 0.25 / 1.5)


def test_with_no_chances_it_is_the_majority_vote_with_ties_to_the_earliest():
    rng = np.random.default_rng(0)
    traces = pd.DataFrame(
        {"problem_id": rng.integers(0, 80, 400), "answer": rng.integers(0, 4, 400).astype(str)}
    )
    best = voting.best_answers(traces).set_index("problem_id")
    for question, answers in traces.groupby("problem_id")["answer"]:
        assert tuple(best.loc[question, ["answer", "votes"]]) == Counter(answers).most_common(1)[0]
    assert best["p_wrong"].isna().all()
