"""The check of a question's wording, against scikit-learn's counts and on real benchmarks."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer

import sare_utils as sare
from sare_utils.beyond import detector_file, novelty
from sare_utils.beyond.wording import fit_wording
from sare_utils.inputs.problems import read_dataset

QUESTIONS = ["she has 0 pens. how many are left?", "he has 0 pens. how many are red?", "where is it?"]


def mean_idf(question, others):
    holds = CountVectorizer(analyzer="char", ngram_range=(2, 2), binary=True).fit([question])
    return np.log((len(others) + 1) / (holds.transform(others).toarray().sum(0) + 0.1)).mean()


def test_rarity_is_the_mean_idf_and_a_training_question_is_left_out_of_its_own():
    wording, held_out = fit_wording(QUESTIONS * 2)  # several traces of a question count once
    new = "it has 0 pens. where is $x^0$?"
    assert wording.rarity(new) == pytest.approx(mean_idf(new, QUESTIONS))
    expected = [mean_idf(own, [other for other in QUESTIONS if other != own]) for own in sorted(QUESTIONS)]
    np.testing.assert_allclose(held_out, expected)


@settings(max_examples=30)
@given(st.text(max_size=40), st.from_regex("[A-Z][a-z]+", fullmatch=True), st.integers(0, 10**9))
def test_names_numbers_and_spacing_do_not_count_and_any_text_has_a_rarity(text, name, number):
    wording, _ = fit_wording(QUESTIONS)
    assert np.isfinite(wording.rarity(text))
    assert wording.rarity(f" {name}\n has  {number} {text}") == wording.rarity(f"Ann has 3 {text}")


def declined(questions, training):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"question": training, "mean_logprob": 0.0, "has_final_answer": True})
    limits = novelty.fit_limits(table.assign(fold=table.index % 5), rng.normal(size=(len(table), 8)), {})
    new = pd.DataFrame({"question": questions, "mean_logprob": 0.0, "has_final_answer": True})
    return [novelty.OTHER_WORDING in why for why in limits.reasons(new, np.zeros((len(new), 8)), {})]


def test_the_rarer_of_two_templates_passes_and_a_trace_with_no_question_is_not_checked():
    training = [f"Add {n} to 5." if n % 10 else f"Halve {n}, and say why." for n in range(100)]
    new = ["Add 700 to 5.", "Halve 8, and say why.", None, r"$\int_x^y \zeta$"]
    assert declined(new, training) == [False, False, False, True]
    assert declined(new, [None, *training]) == [False] * 4


@pytest.mark.parametrize("name", detector_file.ready_made())
def test_a_ready_made_detector_passes_gsm8k_in_any_case_and_few_of_math(name, real_data):
    limits = sare.load_detector(name).limits

    def share_passed(dataset, retype=str):
        _, problems = read_dataset(f"{dataset}={real_data}/benchmarks/{dataset}.jsonl", sare.Settings())
        return np.mean([limits.wording.rarity(retype(q)) <= limits.most_rarity for q in problems["question"]])

    assert share_passed("gsm8k") > 0.99 and share_passed("gsm8k", str.lower) > 0.99
    assert share_passed("math") < 0.3
