"""The GSM8K questions that come with the book, and what a shared copy keeps for the trace explorer.

A shared copy never holds a question. The book finds those that it may show in a file of its own.
"""

import json
from collections.abc import Sequence
from functools import cache

import pandas as pd

from sare_utils.beyond.first_error import fit_steps, step_risks
from sare_utils.locations import SOURCES
from sare_utils.store.run import Run

QUESTIONS = SOURCES / "data" / "gsm8k_questions.json"  # with their licence, and how they were chosen
_OF_EACH_OUTCOME = 30


@cache
def questions() -> pd.DataFrame:
    """The `problem_id`, `question` and `gold` of each GSM8K problem that comes with the book."""
    return pd.DataFrame(json.loads(QUESTIONS.read_text(encoding="utf-8"))["questions"])


def with_questions(run: Run) -> pd.DataFrame:
    """The `run`'s traces. Those of a shared copy gain a `question` and a `gold`, if the book has them."""
    if "question" in run.traces or run.dataset != "gsm8k":
        return run.traces
    return run.traces.merge(questions(), on="problem_id", how="left")


def first_of_each_outcome(traces: pd.DataFrame) -> pd.DataFrame:
    """Of each problem's `traces`, the first right one, the first wrong one, and the first ungraded one."""
    return traces.drop_duplicates(["problem_id", "correct"])


def opening_traces(run: Run) -> pd.DataFrame:
    """The `run`'s first 30 traces of each outcome, whose tokens a shared copy keeps for chapter 9."""
    return run.traces.groupby("correct", dropna=False).head(_OF_EACH_OUTCOME)


def showcase_tables(run: Run, training: Sequence[Run] = ()) -> dict[str, pd.DataFrame]:
    """What the shared copy of a GSM8K `run` holds for the explorer, by the table's name.

    `tokens` are those of the explorer's traces, and of the first 30 right and 30 wrong ones. If `training`
    runs have labelled steps, `step_risks` has each step's, from regressions that never saw its question.
    """
    if run.dataset != "gsm8k":
        return {}
    tables = {}
    if (tokens := run.extra("tokens")) is not None:
        explored = first_of_each_outcome(run.traces[run.traces["problem_id"].isin(questions()["problem_id"])])
        tables["tokens"] = tokens[tokens["id"].isin([*explored["id"], *opening_traces(run)["id"]])]
    if run.has_pooled and (trained := fit_steps(training)):
        tables["step_risks"] = step_risks(trained.stack, run, trained.folds).astype({"risk": "float32"})
    elif (risks := run.extra("step_risks")) is not None:
        tables["step_risks"] = risks
    return tables
