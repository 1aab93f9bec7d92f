import json
import random

import pytest

from sare_utils import SareError, grade, load_problems, load_traces, split_steps
from sare_utils.text import prompts

# A response, its gold, and the right verdict.
ROWS = [
    ("So she has 18 eggs in 2 boxes.", "18", True),
    ("The answer is 7.0", "7", True),
    ("The answer is $1,200.", "1200", True),
    (r"\boxed{\frac{10}{2}}", "5", True),
    (r"\boxed{6\pi}", "6", False),
    ("It is 20 percent.", r"20\%", True),
    ("The answer is August 5, 1950.", "1950", True),
    ("The answer is 0.5", r"\frac{1}{2}", True),
    (r"\boxed{1 + 2x}", "2x+1", True),
    (r"\boxed{(4, 3)}", "(3,4)", False),
    (r"\boxed{9, 4, 1}", "1,4,9", True),
    ("The answer is (A).", "A", True),
    ("The answer is A because it melts.", "(A)", True),
    ("Answer: J", "(J)", True),
    ("Answer: B", "b", True),
    ("Answer: B", "(B) zinc", True),
    ("The answer is (B) vitamin C.", "C", False),
    ("The answer is a metal, (G).", "A", False),
    ("Yes, it is.", "true", True),
    ("The answer is: no", "Yes", False),
    ("The answer is Vienna.", "Vienna", True),
    ("The answer is 1914 to 1945.", "1914-1918", False),
    ("The answer is 18.", "18 eggs", True),
]


@pytest.fixture
def write(tmp_path):
    def write(rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "rows.jsonl"

    return write


def as_rows(chosen):
    return [{"question": f"q{n}", "response": row[0], "gold": row[1]} for n, row in enumerate(chosen)]


@pytest.mark.parametrize("seed", range(30))
def test_no_other_row_changes_a_verdict(write, seed):
    chance = random.Random(seed)
    chosen = chance.sample(ROWS, chance.randint(1, len(ROWS))) + [chance.choice(ROWS)] * chance.choice(
        [0, 60]
    )
    assert load_traces(write(as_rows(chosen)))["correct"].tolist() == [row[2] for row in chosen]


def test_one_fraction_among_numbers_changes_no_other_question(write):
    numbers = [{"question": f"q{n}", "gold": f"${n}"} for n in range(40)]
    alone = load_problems(write(numbers)).set_index("question")
    mixed = load_problems(write([*numbers, {"question": "half", "gold": r"\frac{1}{2}"}])).set_index(
        "question"
    )
    assert mixed.drop("half").equals(alone) and mixed.loc["half", "kind"] == "math"


@pytest.mark.parametrize(
    "golds", [["1", "2", r"\pi"], ["1", "Rome", "yes", "B", r"\pi"], ["yes", "Rome"], ["(A)", "J"]]
)
def test_a_prompt_does_not_give_away_its_answers_type(write, golds):
    problems = load_problems(write([{"question": f"q{gold}", "gold": gold} for gold in golds]))
    assert len({prompts.user_turn("q", kind, "one-shot") for kind in problems["kind"]}) == 1
    for problem in problems.itertuples():
        assert grade(f"The final answer is: {problem.question[1:]}", problem.gold, problem.kind)


@pytest.mark.parametrize("gold", ["3,5", "0,125", "1.234,5", "#REF!"])
def test_a_broken_number_among_numbers_is_refused(write, gold):
    with pytest.raises(SareError, match=r"line 3.*decimal point"):
        load_traces(write(as_rows([*ROWS[:2], ("It is 3.5", gold)])))


def holds(case, write):
    arguments, expected = case["args"], case["expected"]
    if case["call"] == "grade":
        return grade(**arguments) == expected
    if case["call"] == "load_traces":
        traces = load_traces(write(arguments["jsonl_rows"]))
        if "response_holds" in expected:
            return expected["response_holds"] in traces["response"][0]
        return all(traces[column].tolist() == values for column, values in expected.items())
    steps = [step.text for step in split_steps(**arguments)]
    ((test, texts),) = expected.items()
    homes = [next((n for n, step in enumerate(steps) if text in step), None) for text in texts]
    return None not in homes and (test != "apart" or len(set(homes)) == len(homes))


@pytest.mark.parametrize("call", ["grade", "split_steps", "load_traces"])
def test_the_collected_cases(real_data, write, call):
    cases = list(map(json.loads, (real_data / "cases/text.jsonl").read_text(encoding="utf-8").splitlines()))
    cases = [case for case in cases if case["call"] == call]
    assert cases and [case for case in cases if not holds(case, write)] == []
