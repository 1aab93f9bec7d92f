"""A trace's verdict columns, and which grader gave them."""

import hashlib
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pandas as pd

from sare_utils.columns import Row
from sare_utils.text.grading import judge


def graded_columns(problem: Row, response: str) -> Row:
    """Of a `response` that was generated for a `problem`, and so was asked for the closing phrase."""
    gold = None if pd.isna(problem["gold"]) else problem["gold"]
    aliases, choices = list(problem["aliases"]), list(problem["choices"])
    verdict = judge(response, gold, problem["kind"], aliases, choices, problem["prompt"])
    return {
        "parsed": verdict.has_closing_phrase,
        "answer": verdict.answer,
        # A trace that never parses counts as wrong, as in the paper's Table 4.
        "correct": verdict.correct and verdict.has_closing_phrase,
        "correct_paper": verdict.correct_paper,
    }


@cache
def grader_stamp() -> str:
    """Changes with this package's code and math-verify's version, so no number must be raised by hand."""
    parts = [file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    with suppress(PackageNotFoundError):
        parts.append(version("math-verify"))
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]
