"""What the detectors read of a response's numbers and tokens, and the stack that weighs it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import sare_utils as sare
from sare_utils.beyond import stacking, token_features
from sare_utils.beyond.evidence import Tokens, question_keys
from sare_utils.beyond.feature_groups import TRACE_GROUPS, features_of
from sare_utils.beyond.numbers import numbers_in
from sare_utils.beyond.step_groups import STEP_GROUPS, step_features


@pytest.mark.parametrize(
    ("text", "miscalculated"),
    [
        ("Step 1: 3 + 11 + 25 = 40 balls.", [40]),
        ("So it is 180 - (45 + 135) = 90 degrees.", [90]),
        ("He pays 4*15=$<<4*15=61>>61 a month", [61]),
        (r"\[ \frac{3}{4} \times \$1,200 = \$800 \]", [800]),
        ("12.5 quarts/hour * 48 hours = 580 quarts", [580]),
        ("5 + (60% of 5) = 5 + (0.6 * 5) = 5 + 3 = 8 minutes", []),
        ("20 cows * 4 legs + 40 chickens * 2 legs = 80 legs + 80 legs", []),
        ("10 / 3 = 3.33, and 3 / 4 = 75%, and 2 - 5 = -3", []),
        ("x + 2 + 3 = 9, so 2x - 1 = 7 and 45 + 5 = 2S", []),
        ("1 / 0 = 5, 9**9**9 = 1, 2^3 + 1 = 9, ((( = 4, 007 + 1 = 3, ... = 2", []),
    ],
)
def test_only_plain_arithmetic_that_is_wrong_is_flagged(text, miscalculated):
    assert [number.value for number in numbers_in(text, "") if number.is_miscalculated] == miscalculated


def test_random_sums_are_checked_as_python_would_work_them_out():
    rng = np.random.default_rng(0)
    for _ in range(200):
        (a, b, c), (first, second) = rng.integers(1, 999, 3), rng.choice(list("+-*"), 2)
        written, error = f"({a} {first} {b}) {second} {c}", rng.choice([0, 1])
        last = numbers_in(f"In all, {written} = {eval(written) + error:,} eggs.", "")[-1]
        assert (last.is_result, last.is_miscalculated) == (True, error), written


def test_numbers_know_where_they_came_from():
    question, response = "Take 20% of three 50s and 7.", "Step 1: 3 * 50 = 150.\nStep 2: 150 * 0.2 + 9 = 39."
    numbers = numbers_in(response, question)
    assert [response[n.start : n.end] for n in numbers] == ["3", "50", "150", "150", "0.2", "9", "39"]
    assert [n.value for n in numbers if n.is_first_mention and not n.is_given] == [150, 9, 39]
    assert [n.value for n in numbers if n.is_result and not n.is_used_later] == [39]
    assert token_features.answer_checks(numbers, response, question)[2] == 1 / 4  # the 7 goes unused
    assert np.isnan(token_features.answer_checks(numbers, response, "")[:3]).all()


def test_confidence_is_taken_at_the_tokens_of_the_numbers_and_of_the_answer():
    pieces = ["Step", " 1", ": 2", " +", " 9", " =", " 1", "1", ".\nThe final answer is:", " 11"]
    surprise = np.array([9, 8, 0.1, 0.2, 0.3, 7, 0.4, 0.5, 6, 0.05])
    tokens = Tokens("".join(pieces), np.cumsum([len(p) for p in pieces]), np.ones(10), -surprise, surprise)
    numbers = numbers_in(tokens.text, "")
    found = token_features.confidence_at_numbers(tokens, numbers) + token_features.confidence_at_answer(
        tokens, numbers
    )
    greatest, _, mean, _ = (np.exp(found) - 0.01).reshape(-1, 4).T
    # All numbers, results, new operands, operators, all tokens, the answer, and its first mention.
    np.testing.assert_allclose(greatest, [0.5, 0.5, 0.3, 0.2, 9, 0.05, 0.5])
    np.testing.assert_allclose(mean[[1, 2, 6]], [0.45, 0.2, 0.45])


@pytest.fixture(scope="module")
def measured(lm):
    responses = ["Step 1: 2 + 3 = 5 apples.\nStep 2: So 5 is left.", "", "The milk is cold.\nIt is left."]
    return sare.measure(lm, pd.DataFrame({"question": "Add 2 to 3.", "response": responses}), tokens=True)


def test_a_trace_has_the_same_features_alone_as_among_others(measured):
    together = features_of(measured, TRACE_GROUPS)
    assert together.ids.tolist() == [0, 2]
    of_steps = step_features(measured, measured.steps, STEP_GROUPS)
    for trace in together.ids:
        own = {
            name: rows[rows["id"] == trace]
            for name, rows in vars(measured).items()
            if isinstance(rows, pd.DataFrame)
        }
        alone = replace(measured, **own)
        for name, values in features_of(alone, TRACE_GROUPS).groups.items():
            np.testing.assert_allclose(values, together.of([trace]).groups[name], err_msg=name)
        for name, values in step_features(alone, alone.steps, STEP_GROUPS).items():
            np.testing.assert_allclose(values, of_steps[name][measured.steps["id"] == trace], err_msg=name)


def test_traces_without_tokens_or_last_states_keep_the_earlier_groups(measured):
    older = replace(measured, tokens=None, pooled=measured.pooled.drop(columns="last_state"))
    kept = features_of(older, TRACE_GROUPS, skip_missing=True).groups
    assert set(stacking.FIRST_DESIGN) < set(kept) < set(TRACE_GROUPS)
    for name in TRACE_GROUPS.keys() - kept.keys():
        with pytest.raises(sare.SareError, match="add_energies"):
            features_of(older, [name])


def test_an_out_of_fold_chance_comes_from_a_regression_that_never_saw_the_question():
    rng = np.random.default_rng(0)
    wrong, questions = np.repeat(rng.random(60) < 0.5, 2), np.repeat(range(60), 2)
    features = np.repeat(rng.normal(size=(60, 80)), 2, axis=0) + 0.2 * wrong[:, None]
    stack, folds, out_of_fold = stacking.fit_stack({"all": features}, wrong, questions)
    assert (folds[::2] == folds[1::2]).all()
    np.testing.assert_allclose(stack.p_wrong({"all": features}, folds), out_of_fold)
    np.testing.assert_allclose(
        stack.p_wrong({"all": features}, folds * 0 - 1), stack.p_wrong({"all": features})
    )
    scaled, target = (features - features.mean(0)) / features.std(0), (wrong - wrong.mean()) / wrong.var()
    plain = [
        Ridge(alpha).fit(scaled[folds != 2], target[folds != 2]).predict(scaled[folds == 2])
        for alpha in stacking.PENALTIES
    ]
    found = stack.experts["all"](features, folds)[folds == 2]
    assert sum(np.allclose(found, each, atol=1e-4) for each in plain) == 1


def test_a_question_is_known_across_files_by_its_letters_and_digits():
    traces = pd.DataFrame({"id": list("abcd"), "question": ["Ann has 3?", "ann  has 3", "Ann has 4?", None]})
    assert question_keys(traces).tolist() == ["annhas3", "annhas3", "annhas4", "d"]
