"""The check of a question's wording, against plain sets of 4-grams and on real benchmarks."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sare_utils.beyond.wording import fit_wording

QUESTIONS = ["Ann has 3 pens. How many are left?", "Bo has 41 pens. How many are red?", "Where is Rome?"]


def ngrams(question):
    text = re.sub("[0-9]+", "0", question.lower())
    return {text[at : at + 4] for at in range(len(text) - 3)}


def mean_idf(question, others):
    holding = [sum(ngram in ngrams(other) for other in others) for ngram in ngrams(question)]
    return np.mean([math.log((len(others) + 1) / (count + 0.1)) for count in holding])


def test_rarity_is_the_mean_idf_and_a_training_question_is_left_out_of_its_own():
    wording, held_out = fit_wording(QUESTIONS * 2)  # several traces of a question count once
    new = "Cy has 7 pens. Where is $x^2$?"
    assert wording.rarity([new])[0] == pytest.approx(mean_idf(new, QUESTIONS))
    expected = [mean_idf(own, [other for other in QUESTIONS if other != own]) for own in QUESTIONS]
    np.testing.assert_allclose(held_out, expected)


@settings(max_examples=30)
@given(st.text(st.characters(codec="ascii"), max_size=40), st.integers(0, 10**9))
def test_case_spacing_and_numbers_do_not_count_and_any_text_has_a_rarity(text, number):
    wording, _ = fit_wording(QUESTIONS)
    retyped = f" {re.sub('[0-9]+', str(number), text).upper().replace(' ', '\n ')} "
    own, other = wording.rarity([text, retyped])
    assert np.isfinite(own) and own == other
