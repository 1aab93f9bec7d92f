"""Which traces a detector that was fitted on GSM8K declines, and how well calibrated it is on the others.

    python -m benchmarks.declining BENCHMARKS_DIR [--new RUN_DIR ...]

BENCHMARKS_DIR holds gsm8k.jsonl, csqa.jsonl and math.jsonl. The responses are the model's recorded ones, or
made up here.
--new takes further runs of the model, such as that of `sare run --seed 1 --n 100 --samples 8`. With no
BENCHMARKS_DIR only they are tested, and no model is loaded.
What the model reads is stored under --out, so another detector with the same prompt is tested in seconds.
"""

import argparse
import json
import random
import string
from pathlib import Path

import numpy as np
import pandas as pd

import sare_utils as sare
from benchmarks.checking import recorded_traces
from benchmarks.common import print_table
from sare_utils.beyond import novelty
from sare_utils.text import prompts

BINS, DRAWS = 10, 200
REASONS = {
    "wording": novelty.OTHER_WORDING,
    "far": novelty.FAR,
    "unlikely": novelty.UNLIKELY,
    "no answer": novelty.NO_ANSWER,
    "other prompt": novelty.OTHER_PROMPT,
}


def gibberish(rng):
    """Runs along a keyboard, or random letters."""
    letters = rng.choice(["qwertyuiopasdfghjklzxcvbnm", "".join(rng.sample(string.ascii_lowercase, 26))])
    return " ".join(
        letters[at : at + rng.randint(3, 6)] for at in rng.choices(range(22), k=rng.randint(3, 5))
    )


def as_steps(rng):
    return f"Step 1: {gibberish(rng)}.\nStep 2: {gibberish(rng)}.\nThe final answer is: {rng.randint(1, 99)}"


def in_another_prompt(traces, turn):
    messages = [[{"role": "user", "content": turn(trace)}] for trace in traces.itertuples()]
    return traces.assign(messages=messages)


def test_sets(model, folder, n):
    """Each file's traces share a prompt, which is then read once."""
    gsm8k, csqa, math = (
        recorded_traces(model, f"{name}={folder / name}.jsonl") for name in ("gsm8k", "csqa", "math")
    )
    rng, few, half = random.Random(0), gsm8k[: n // 10], n // 2
    questions = gsm8k["question"][: n // 5].to_frame()
    in_training_prompt = {
        "CSQA, as a bare question": csqa[:half],
        "MATH, as a bare question": math[-(2 * n // 5) :],
        "gibberish": questions.assign(
            response=["asdf qwer zxcv", *(gibberish(rng) for _ in questions.index[1:])]
        ),
        "gibberish, set out as steps": questions.assign(response=[as_steps(rng) for _ in questions.index]),
        "the right answer, in two lines": few.assign(
            response=[
                f"Step 1: The answer works out to {gold}.\nThe final answer is: {gold}"
                for gold in few["gold"]
            ],
            is_correct=True,
        ),
        "an empty response": questions[:1].assign(response=""),
    }
    own_prompt = in_another_prompt(
        csqa[half:n], lambda trace: prompts.user_turn(trace.question, "choice", "one-shot", trace.choices)
    )
    no_prompt = in_another_prompt(few, lambda trace: trace.question)
    return [
        in_training_prompt,
        {"CSQA, in its own prompt": own_prompt},
        {"GSM8K, with no instructions": no_prompt},
    ]


def calibration_error(wrong, chances):
    """The mean gap between the chance and the share that is wrong, in bins of equal size."""
    bins = np.array_split(np.argsort(chances, kind="stable"), min(BINS, len(wrong)))
    return sum(abs((wrong - chances)[rows].sum()) for rows in bins) / len(wrong)


def summary(name, assessed):
    why = assessed["why_unscored"]
    row = {"traces": name, "n": len(why), "declined": (why != "").mean()}
    row |= {short: why.str.contains(reason, regex=False).mean() for short, reason in REASONS.items()}
    scored = assessed.dropna(subset=["p_wrong_alone", "correct"])
    if scored.empty:
        return row
    wrong, chances = ~scored["correct"].to_numpy(bool), scored["p_wrong_alone"].to_numpy()
    row |= {"scored": len(scored), "wrong": wrong.mean(), "mean p_wrong": chances.mean()}
    if len(scored) < 5 * BINS:
        return row
    # Even exact chances show some error in so few traces.
    ideal = np.random.default_rng(0).random((DRAWS, len(chances))) < chances
    floor = np.mean([calibration_error(each, chances) for each in ideal])
    row |= {"calibration error": calibration_error(wrong, chances), "if exact": floor}
    return row | {"with agreement": calibration_error(wrong, scored["p_wrong"].to_numpy())}


def of_new_run(detector, run):
    """A trace with no final answer is wrong by rule, so it is counted apart."""
    assessed = detector.assess(run)
    is_new = ~assessed["in_training"].to_numpy()
    answered = run.traces["parsed"].to_numpy()
    parts = {
        "new questions": answered & is_new,
        "training questions": answered & ~is_new,
        "all with a final answer": answered,
        "no final answer": ~answered,
    }
    return [summary(f"{run.dataset}, {name}", assessed[rows]) for name, rows in parts.items() if rows.any()]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", type=Path, nargs="?")
    parser.add_argument("--new", metavar="RUN_DIR", nargs="+", default=[])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--detector", help="by default the model's ready-made one")
    parser.add_argument("--n", type=int, default=100, help="CSQA traces; the other sets are in proportion")
    parser.add_argument("--out", type=Path, default="output/declining")
    options = parser.parse_args(arguments)
    if not (options.benchmarks or options.new):
        parser.error("give BENCHMARKS_DIR, or --new RUN_DIR")

    detector = sare.load_detector(options.detector or options.model)
    rows = [row for folder in options.new for row in of_new_run(detector, sare.load_run(folder))]
    for sets in test_sets(options.model, options.benchmarks, options.n) if options.benchmarks else []:
        table = pd.concat(sets, names=["set", None]).reset_index(level="set")
        columns = ["question", "choices", "messages", "response", "is_correct"]
        run = sare.score(table.filter(columns), options.model, options.out, detector=detector)
        rows += [
            summary(name, part) for name, part in run.traces.groupby(table["set"].to_numpy(), sort=False)
        ]
    print_table(rows, digits=3)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "declining.json").write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
