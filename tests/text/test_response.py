import random

import pytest

from sare_utils import split_steps
from sare_utils.settings import KINDS
from sare_utils.text.grading import Judgement, judge
from sare_utils.text.response import THINKING_STYLES, opens_thinking, read_response, with_thinking
from tests.text.test_answers import QUANTITIES

# As the models write them, one for each row of THINKING_STYLES.
STYLES = [
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<analysis>", "</analysis>"),
    ("<reflection>", "</reflection>"),
    ("<|think|>", "<|/think|>"),
    ("<scratchpad>", "</scratchpad>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|><|begin_of_solution|>"),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<unused94>thought\n", "<unused95>"),
    ("Here is my thought process:\n", "Here is my response:\n"),
    ("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
]
TAGGED = [style for style in STYLES if not style[0].startswith("Here")]
TOKENS = [
    "<|im_end|>",
    "</s>",
    "<end_of_turn>",
    "<|eot_id|>",
    "<|endoftext|>",
    "<eos>",
    "<turn|>",
    "<|return|>",
    "<|end|>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "[|endofturn|]",
    "<pad>",
]
DRAFT = "So the final answer is 99, or \\boxed{A}?\n\nStep 1: No, wait.\n\nAnswer: no. Graz."
CASES = [(response, gold, "number") for response, right, wrong in QUANTITIES for gold in (right, wrong)] + [
    (response, gold, kind)
    for response in ["C", "No.", "Vienna", "The final answer is: Vienna", "Answer: (C)", "I cannot tell.", ""]
    for gold, kind in [
        ("C", "choice"),
        ("A", "choice"),
        ("no", "boolean"),
        ("Vienna", "text"),
        ("Graz", "text"),
    ]
] * 5


def test_every_style_is_tried():
    assert len(STYLES) == len(THINKING_STYLES)


@pytest.mark.parametrize("seed", range(4))
def test_thinking_and_special_tokens_change_no_verdict(seed):
    chance = random.Random(seed)
    for response, gold, kind in CASES:
        (opener, closer), token = chance.choice(TAGGED), chance.choice(TOKENS)
        any_opener, any_closer = chance.choice(STYLES)
        plain = judge(response, gold, kind)
        for prompt, text in [
            ("", any_opener + DRAFT + any_closer + response),
            ("", DRAFT + closer + "\n\n" + response + token),
            ("Q\n" + opener, DRAFT + closer + response),
            ("Q\n<think>\n", opener + DRAFT + closer + response),
            ("", with_thinking(DRAFT, response)),
            ("", response + token * chance.randint(1, 3)),
            ("", token + response),
        ]:
            if not (prompt and opener == "analysis"):  # those words are a tag only where a text starts
                assert judge(text, gold, kind, prompt=prompt) == plain, text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("opener", [opener for opener, _ in TAGGED])
def test_thinking_that_is_cut_off_holds_no_answer(opener, kind):
    nothing = Judgement(answer="", has_closing_phrase=False, correct=False, correct_paper=False)
    assert judge(opener + DRAFT, "99", kind) == nothing and read_response(opener + DRAFT).is_cut_off
    if opener != "analysis":
        assert judge(DRAFT, "99", kind, prompt="<|user|>Q<|assistant|>" + opener) == nothing


@pytest.mark.parametrize(("opener", "closer"), STYLES)
def test_steps_hold_all_the_thinking_and_no_tag(opener, closer):
    text = f"{opener}Pens are 2.\n\nFour make 8.{closer}Step 1: It is 8.<|im_end|>\n<|endoftext|>"
    assert [step.text.strip() for step in split_steps(text)] == [
        "Pens are 2.",
        "Four make 8.",
        "Step 1: It is 8.",
    ]


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("<\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c><think>\n", True),
        ("Reason in <think> </think> tags. User: Q. Assistant: <think>", True),
        ("<|im_start|>assistant\n<think>\nOkay, let me", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("Open with <think> and go on.\nQ: What is 2 + 2?\nA:", False),
        ("<|im_start|>user\n<think> is a tag<|im_end|>\n<|im_start|>assistant\n", False),
        ("", False),
    ],
)
def test_a_prompt_may_open_the_thinking(prompt, is_open):
    assert opens_thinking(prompt) == is_open


@pytest.mark.parametrize(
    "response",
    [
        "Here is my thought process: 2 + 2 = 4.",
        "Here is my response: 4",
        "analysis: 2 + 2 = 4",
        "The analysis\nIt is 4.",
        "No `<think>` is needed: 4",
        "<|a|> + 4",
    ],
)
def test_words_that_only_look_like_a_tag_hide_nothing(response):
    assert read_response(response).visible == response


def test_with_thinking_adds_it_once():
    assert (
        with_thinking(" hm ", "4") == with_thinking("<think>hm</think>", "4") == "<think>\nhm\n</think>\n\n4"
    )
    assert with_thinking("hm", "[THINK]hm[/THINK]4") == "[THINK]hm[/THINK]4"
    assert with_thinking(None, "4") == "4" and read_response(with_thinking("hm", "")).is_cut_off


def test_without_a_gold_there_is_an_answer_and_no_verdict():
    assert judge("The final answer is: 4", None, "number") == ("4", True, None, None)
