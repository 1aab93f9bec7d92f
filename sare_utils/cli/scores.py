"""The spreadsheets that `sare score` and `--detector` write, and what is printed of them."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from sare_utils.book.tables import write_csv
from sare_utils.columns import CONFIDENCE_COLUMNS
from sare_utils.store.run import Run

_OF_DETECTOR = ("p_wrong", "p_wrong_alone", "why_unscored", "suspect_step")
_COLUMNS = (
    *(*_OF_DETECTOR, "correct", "given_correct", "answer"),
    *("n_tokens", "n_steps", "mean_energy", "last_energy", *CONFIDENCE_COLUMNS, "unmeasured"),
)


def report_scores(run: Run, tables: Path) -> None:
    file = tables / "scores" / f"{run.path.name}.csv"
    energies = run.steps.groupby("id")["energy"].agg(mean_energy="mean", last_energy="last")
    write_csv(run.traces.set_index("id").join(energies).filter(_COLUMNS), file, missing="")
    print(f"A row for each trace is in {file}")


def report_detector(run: Run, assessed: pd.DataFrame, tables: Path) -> None:
    """From what `Detector.assess` gives for the `run`."""
    from sare_utils.beyond.choosing import best_answers

    print(f"{run.label}: the detector scored {assessed['p_wrong'].count()} of {len(assessed)} traces.")
    reasons = assessed["why_unscored"].str.split("; ").explode()
    for reason, count in reasons[reasons != ""].value_counts().items():
        print(f"  Not scored ({count}): {reason}.")
    found = assessed.filter(_OF_DETECTOR)
    if found["suspect_step"].isna().all():
        found = found.drop(columns="suspect_step")
    report_scores(replace(run, traces=run.traces.assign(**dict(found.items()))), tables)
    if assessed["problem_id"].duplicated().any():
        best, file = best_answers(assessed), tables / "answers" / f"{run.path.name}.csv"
        write_csv(best.set_index("id"), file, missing="")
        print(f"Each question's best answer is in {file}")
        if comparison := _against_majority(best, assessed):
            print(comparison)


def _against_majority(best: pd.DataFrame, assessed: pd.DataFrame) -> str:
    graded = best.dropna(subset=["correct", "majority_correct"])
    if graded.empty:
        return ""
    ours, majority = graded["correct"].astype(bool), graded["majority_correct"].astype(bool)
    one = assessed["correct"].astype(float).groupby(assessed["problem_id"]).mean().mean()
    return (
        f"Of {len(graded)} graded questions, the best answer is right in {ours.mean():.1%}, the "
        f"majority's in {majority.mean():.1%}, and one trace in {one:.1%}.\n"
        f"  Against the majority, it wins {(ours & ~majority).sum()} and loses {(majority & ~ours).sum()}."
    )
