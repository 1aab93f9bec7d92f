"""A problem's traces, and the ids that tell them apart."""

from collections.abc import Sequence

import pandas as pd

from sare_utils.settings import GenerateSettings


def with_samples(problems: pd.DataFrame, settings: GenerateSettings) -> pd.DataFrame:
    """A row for each trace to write, with its `sample` from 0, and the `id` that decides its draws."""
    rows = problems.iloc[pd.RangeIndex(len(problems)).repeat(settings.samples)].reset_index(drop=True)
    samples = rows.groupby("problem_id").cumcount()
    ids = [
        f"{problem}-{settings.seed}" + (f"-{sample}" if sample else "")
        for problem, sample in zip(rows["problem_id"], samples, strict=True)
    ]
    rows = rows.assign(id=ids, sample=samples)
    return rows[["id", *rows.columns.drop("id")]]


def parse_ids(ids: Sequence[str] | pd.Series) -> pd.DataFrame:
    """The `id`, `problem_id` and `sample` of a stored run's traces."""
    parts = [[*each.split("-"), 0] for each in ids]
    found = {"problem_id": [part[0] for part in parts], "sample": [int(part[2]) for part in parts]}
    return pd.DataFrame({"id": ids, **found})
