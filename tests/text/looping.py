"""Time grading and splitting on 1,000,000 characters of looping text: `python -m tests.text.looping`."""

import time

from sare_utils.text.grading import judge
from sare_utils.text.steps import split_steps

LOOPS = [
    *["#### ", "The final answer is (", "The final answer is: 1+", "Answer: ", "the answer is ", "A: \n"],
    *["\\boxed{", "\\boxed{1} and ", "\\[", "$", "\\begin{a}", "\\text{", "(", "**a", "_", "`", "```\n"],
    *["<think>", "<think>a</think>b", "<answer>", "<|im_end|>", "<", '{"a": "', '"answer": "1", '],
    *["\n", " ", "a\n", "- a\n", "1. a\n\n", "Step 1: ", "Step 1\n", "1", "1 ", "in 1 ", "A or ", "Paris, "],
]
GOLDS = {"number": "7", "math": r"\frac{1}{2}", "choice": "B", "boolean": "yes", "text": "Paris Hilton"}


def cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


if __name__ == "__main__":
    rows = []
    for loop in LOOPS:
        text = loop * (1_000_000 // len(loop))
        grading = max(cpu_seconds(judge, text, gold, kind) for kind, gold in GOLDS.items())
        rows.append((grading, cpu_seconds(split_steps, text), loop))
    print("grading  splitting  loop (CPU seconds; grading is the slowest kind)")
    for grading, splitting, loop in sorted(rows, key=lambda row: row[0] + row[1]):
        print(f"{grading:7.2f}  {splitting:9.2f}  {loop!r}")
