"""What a chapter hands to the front page: its verdicts, its headlines, and how its method was changed.

The front page shows these, and does not work them out again, so it agrees with an edited chapter.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from sare_utils.analysis import options
from sare_utils.analysis.claims import claims
from sare_utils.analysis.detection import papers_classifier
from sare_utils.analysis.states import papers_clusterer
from sare_utils.analysis.verdicts import COLUMNS, verdicts
from sare_utils.book.choices import Choices
from sare_utils.columns import Row
from sare_utils.inputs.problems import digest

FILE = ".report.json"
FRONT = "00_front"


@dataclass
class Report:
    """One chapter's. `verdicts` has rows like those of `sare.verdicts`."""

    chapter: str
    basis: str  # a digest of the runs
    parameters: dict[str, Any]  # of the analysis, as the chapter began
    method: dict[str, Any] = field(default_factory=dict)  # those that are not the paper's, as it ended
    edits: list[str] = field(default_factory=list)  # the chapter's definitions that differ from the library's
    headlines: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # the paper's figures and tables that it answers
    verdicts: dict[str, list[Row]] = field(default_factory=dict)  # by claim

    def as_bytes(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode()

    @property
    def departures(self) -> list[str]:
        """How the chapter's method differs from the paper's, as Markdown."""
        return [f"`{name} = {value}`" for name, value in self.method.items()] + self.edits


def basis_of(choices: Choices) -> str:
    return digest(
        [[run.path.name, len(run.traces), int(run.traces["correct"].sum())] for run in choices.all_runs]
    )


def changed_parameters(analysis: options.Analysis) -> dict[str, Any]:
    default = options.Analysis()
    values = {name: getattr(analysis, name) for name in options.PARAMETERS}
    return {name: value for name, value in values.items() if value != getattr(default, name)}


def changed_method(analysis: options.Analysis) -> dict[str, Any]:
    """`changed_parameters`, and any estimator that is not the paper's."""
    changed = changed_parameters(analysis)
    for name, papers in {
        "clusterer": papers_clusterer(analysis.K),
        "classifier": papers_classifier(),
    }.items():
        own = getattr(analysis, name)
        if own is not None and repr(own) != repr(papers):
            changed[name] = " ".join(repr(own).split())
    return changed


def read_all(out: Path) -> list[Report]:
    """Every report in the output folder `out`, the latest last."""
    files = sorted(out.glob(f"tables/*/{FILE}"), key=lambda file: file.stat().st_mtime)
    return [report for report in map(_read, files) if report]


def chapter_reports(choices: Choices) -> dict[str, Report]:
    """By chapter, the latest report in the output folder that is of the same runs as these `choices`.

    A report does not count if its chapter lacked an analysis parameter that these choices were given.
    """
    asked, basis, found = changed_parameters(choices.initial), basis_of(choices), {}
    for report in read_all(choices.out):
        if report.basis == basis and asked.items() <= report.parameters.items():
            found[report.chapter] = report
    return dict(sorted(found.items()))


def reported_verdicts(choices: Choices, reports: dict[str, Report]) -> pd.DataFrame:
    """`verdicts` as the chapters' `reports` give them, with the `chapter` that each came from.

    Any that no chapter has reported is worked out for these `choices`, and its `chapter` is empty.
    """
    rows: dict[str, list[Row]] = {}
    for report in reports.values():
        for key, own in report.verdicts.items():
            if key not in rows or report.chapter == claims()[key].chapter:
                rows[key] = [row | {"chapter": report.chapter} for row in own]
    if missing := [key for key in claims() if key not in rows]:
        for row in verdicts(choices.runs, choices.analysis, only=missing).to_dict("records"):
            rows.setdefault(row["key"], []).append(row | {"chapter": ""})
    return pd.DataFrame([row for key in claims() for row in rows[key]], columns=[*COLUMNS, "chapter"])


def _read(file: Path) -> Report | None:
    try:
        return Report(**json.loads(file.read_text(encoding="utf-8")))
    except ValueError, TypeError:  # damaged, or another version's
        return None
