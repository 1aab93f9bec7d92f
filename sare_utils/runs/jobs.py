"""Share out what some runs lack among jobs. A large run splits by problem."""

from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np

from sare_utils.errors import SareError
from sare_utils.inputs import hub
from sare_utils.runs import launching
from sare_utils.runs.completing import Cell, ensure_all, fill_shards, lacking
from sare_utils.runs.identity import Sample
from sare_utils.runs.model_source import ModelSource
from sare_utils.settings import Settings


def fill_by_jobs(models: list[ModelSource], samples: list[Sample], out: Path, settings: Settings) -> None:
    """Afterwards, `ensure_all` finds nothing left to compute."""
    if any(model.given for model in models):
        raise SareError("Each job loads the model itself, so give its Hub id or its folder.")
    names = [model.name for model in models]

    def cells() -> list[Cell]:
        """This also takes up what earlier jobs saved."""
        wanted = (Cell(name, lacking(out, name, sample, settings)) for name in names for sample in samples)
        return [cell for cell in wanted if len(cell.sample.rows)]

    if left := cells():
        places = launching.environments(settings, len(left))
        for name in dict.fromkeys(cell.model for cell in left):
            hub.fetch_model(name)  # once, and where there is a network
        works = [partial(fill_shards, out, uuid4().hex, part, settings) for part in split(left, len(places))]
        faults = launching.run_jobs(works, places, settings, out)
        if problems := sum(len(cell.sample.rows) for cell in cells()):
            raise SareError(
                f"{problems} problems are left. All else is saved, and the same command carries on.\n"
                + "\n".join(faults or ["The jobs' machines chose different dtypes: set one with --dtype."])
            )
    if settings.study:
        study = partial(ensure_all, models, samples, out, settings)
        if faults := launching.run_jobs([study], launching.environments(settings, 1), settings, out):
            raise SareError(f"The runs are complete, but not their study. {faults[0]}")


def split(cells: list[Cell], jobs: int) -> list[list[Cell]]:
    """Equal stretches of all the cells' problems, in order, so that a job loads few models."""
    sizes = [len(cell.sample.rows) for cell in cells]
    job_of = np.split(np.arange(sum(sizes)) * jobs // sum(sizes), np.cumsum(sizes)[:-1])
    parts: dict[int, list[Cell]] = {}
    for (model, sample), owners in zip(cells, job_of, strict=True):
        for job, rows in sample.rows.groupby(owners):
            parts.setdefault(job, []).append(Cell(model, sample._replace(rows=rows)))
    return list(parts.values())
