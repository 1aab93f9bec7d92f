from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sare_utils import SareError, grade, load_problems
from sare_utils.settings import KINDS, PAPER_DATASETS
from sare_utils.text import math_judge
from sare_utils.text.answers import extract_answer, has_final_answer
from sare_utils.text.grading import grade_as_published, judge

FINAL = "The final answer is: "


@pytest.mark.parametrize(
    ("kind", "answer", "right", "wrong"),
    [
        ("number", "$29.00.", "29", "2900"),
        ("number", "72, in total,", "72", "7"),
        ("number", "$70,000", "70000", "70"),
        ("number", "**73**", "73", "7"),
        ("number", "3.5", "3.50", "35"),
        ("number", "-3", "-3", "3"),
        ("number", "-$3", "-3", "3"),
        ("number", "2 2/3", "8/3", "2"),
        ("number", r"$\boxed{1{,}200}$", "1,200", "1"),
        ("number", r"\frac{1}{2}", "0.5", "1"),
        ("number", "16 - 7 = 9", "9", "16"),
        ("number", "9, since 16 - 9 = 7", "9", "7"),
        ("number", "18 (which is 2 x 9 = 18.0 or so)", "18", "2"),
        ("number", "\n\n42", "42", "4"),
        ("number", "3\nProblem: more. The final answer is: 9", "3", "9"),
        ("math", r"$2\sqrt{3}$. I hope it is correct.", r"\sqrt{12}", "2"),
        ("math", "0.5", r"\frac{1}{2}", r"\frac{1}{3}"),
        ("math", "\n$$\nx^2 + 1\n$$", "1+x^2", "x^2"),
        ("math", "2√21", r"\sqrt{84}", "2"),
        ("math", "√(x+1)/2", r"\frac{\sqrt{x+1}}{2}", r"\sqrt{x}"),
        ("math", "x² + 1", "1+x^2", "2x+1"),
        ("math", "60°", r"60^\circ", "6"),
        ("math", "pi/2", r"\frac{\pi}{2}", r"\pi"),
        ("math", "(\u2212∞, 3]", r"(-\infty,3]", r"(-\infty,3)"),
        ("math", "(3, 4).", "(3,4)", "(4,3)"),
        ("choice", "(B) library", "B", "A"),
        ("choice", "[C]", "C", "A"),
        ("choice", "option d.", "D", "A"),
        ("choice", "A bank (E)", "E", "A"),
        ("boolean", "Yes, it is", "True", "False"),
        ("boolean", "(Yes or No): No", False, True),
        ("boolean", "the claim is false.", "no", "yes"),
        ("text", "It was the Beatles.", "Beatles", "Beat"),
        ("text", "Rome\nnot Paris", "rome", "Paris"),
        ("text", "No, although yes is tempting", "no", "yes"),
        ("text", "3.5 km", "3.5", "35"),
        ("text", "-4", "-4", "4"),
        ("number", "6.00E+02", "600", "6"),
        ("text", "The The", "The The", "!!!"),
        ("text", "!!!", "!!!", "The The"),
        ("text", "Bogota", "Bogotá", "Bogor"),
        ("text", "Ice cream", "ice-cream", "ice-cube"),
        ("text", "non-fiction", "nonfiction", "fiction"),
        ("number", "$1,250.", "1250", "1"),
        ("math", r"2\sqrt{3}", r"2\sqrt3", "2"),
    ],
)
def test_answers(kind, answer, right, wrong):
    assert grade(FINAL + answer, right, kind) is True
    assert grade(FINAL + answer, wrong, kind) is False


@pytest.mark.parametrize(
    ("kind", "answer", "gold"),
    [
        ("text", "unknown", "no"),
        ("text", "no one knows", "no"),
        ("text", "Paris or London", "Paris"),
        ("text", "not Paris", "Paris"),
        ("text", "Paris", "The The"),
        ("boolean", "(Yes or No)", "yes"),
        ("boolean", "True or False", "True"),
        ("choice", "A or B", "A"),
        ("choice", "B or C", "B"),
        ("number", "3 or 4", "3"),
    ],
)
def test_a_hedge_or_an_echo_is_not_right(kind, answer, gold):
    assert not grade(FINAL + answer, gold, kind)


@pytest.mark.parametrize(
    ("kind", "response", "answer"),
    [
        ("number", "The final answer is $1,250.", "$1,250"),
        ("number", "<think>The final answer is 7? No.</think>The final answer is: 8", "8"),
        ("number", "<think>The final answer is 7? Let me check", None),
        ("number", "## Step 1: Halve it\n\\[\nx = 4\n\\]\n\n## Step 2: Done\n" + FINAL + "$\\boxed{4}$", "4"),
        ("number", "#### 1. Add them\n3 + 4 = 7\n\n#### 2. Double it\nThat makes 14.", "14"),
        ("number", "**Answer:** 18 eggs, in 2 boxes", "18"),
        ("number", "### Final Answer\n\n18 eggs, in 2 boxes", "18"),
        ("choice", "A: motel is unlikely.\nB: chair fits.\nSo the correct answer is **B. chair**", "B"),
        ("choice", "It is quiet.\n\nAnswer: (C)", "C"),
        ("boolean", "Ice melts. Final answer: yes", "True"),
        ("text", "To answer: we need a capital.", None),
    ],
)
def test_the_ways_that_real_output_ends(kind, response, answer):
    assert extract_answer(response, kind) == answer


def test_aliases_and_option_texts():
    assert grade(FINAL + "NYC", "New York City", "text", aliases=["nyc"])
    assert grade(FINAL + "a library.", "B", "choice", choices=["bank", "library"])


def test_places_in_order_of_preference():
    places = [
        "The final answer is 1",
        r"\boxed{2}",
        "<answer>3</answer>",
        "#### 4",
        "A: 5",
        "the answer is 6",
        "so 7",
    ]
    for first in range(len(places)):
        assert extract_answer("\n".join(places[first:]), "number") == str(first + 1)
    assert extract_answer("<think>The final answer is: 1</think>So 2", "number") == "2"


def test_only_the_final_phrase_with_an_answer_saves_a_retry():
    assert has_final_answer("**The final answer is** 4", "number")
    for text in [r"\boxed{4}", FINAL, FINAL + "{number}", FINAL + "\nStep 4: more", FINAL + "many"]:
        assert not has_final_answer(text, "number"), text
    with pytest.raises(SareError, match="kind"):
        grade(FINAL + "4", "4", "integer")


def test_maths_is_graded_in_a_thread_and_in_bounded_time(monkeypatch):
    monkeypatch.setattr(math_judge, "PATIENCE_SECONDS", 2)
    with ThreadPoolExecutor() as pool:
        assert not pool.submit(grade, FINAL + "9^{9^{9^{9}}}+1", r"\frac{1}{2}", "math").result(60)
        assert pool.submit(grade, FINAL + "2^{-1}", r"\frac{1}{2}", "math").result(60)


@given(st.text(), st.sampled_from([kind for kind in KINDS if kind != "math"]))
def test_any_text_gets_a_verdict(text, kind):
    assert grade(FINAL + text, "1", kind) in (True, False)


FRAGMENTS = (
    "0|1|7.|1/0|1e999|½|²|-|\u2212|$|$$|\\|\\boxed{|\\text{|{|}|(|)|[|]|**|_|=|≈|,|.|:|!|&|'|A|B|I|a|yes"
    f'|or|in| |\n|\n\n|{FINAL}|Answer: |<answer>|{{"answer": |"|\\ud83d|Step 1:|<think>|Rome'
).split("|")


@settings(max_examples=400)
@given(*[st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)] * 2)
def test_any_markup_gets_a_verdict_and_an_answer_that_can_be_stored(response, gold):
    with patch.object(math_judge, "equivalent", return_value=False):
        for kind in KINDS:
            judgement = judge(response, gold, kind, aliases=[gold], choices=["Rome", gold])
            assert judgement.correct in (True, False) and isinstance(judgement.answer.encode(), bytes)


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "${:,.2f}.", "**{}** eggs"]))
def test_numbers_are_compared_by_value(number, form):
    assert grade(FINAL + form.format(number), number, "number")
    assert not grade(FINAL + form.format(number), number + 1, "number")


@pytest.mark.parametrize("name", PAPER_DATASETS)
def test_every_gold_matches_itself(real_data, name):
    problems = load_problems(name, n=None, file=real_data / f"benchmarks/{name}.jsonl")
    forms = [r"$\boxed{%s}$", "%s"] if name == "math" else ["%s"]
    failures = [
        (form, p.gold)
        for p in problems.itertuples()
        for form in forms[: 1 if "\n" in p.gold else 2]
        if not grade(FINAL + (form % p.gold).replace("\n", " "), p.gold, p.kind, p.aliases, p.choices)
    ]
    assert failures == []
    if name == "math":
        unmatchable = (
            1 - problems["gold"].map(lambda gold: grade_as_published(FINAL + gold, gold, "math")).mean()
        )
        assert 0.3 < unmatchable < 0.4


@pytest.mark.parametrize(
    ("file", "kind", "least"),
    [
        ("gsm8k_gpt3", "number", 0.995),
        ("csqa_gpt4o_mini", "choice", 0.995),
        ("math_qwen25", "math", 0.99),
        ("processbench_gsm8k", "number", 0.98),
        ("hotpotqa_r1searcher", "text", 0.95),
    ],
)
def test_verdicts_agree_with_other_graders(real_data, file, kind, least):
    traces = pd.read_json(real_data / f"trajectories/{file}.jsonl", lines=True, dtype=False)
    agree = [grade(t.response, t.gold, kind) == t.is_correct for t in traces.itertuples()]
    assert sum(agree) >= least * len(agree)
