"""The spreadsheet that `sare score` writes."""

from pathlib import Path

from sare_utils.book.tables import write_csv
from sare_utils.columns import CONFIDENCE_COLUMNS
from sare_utils.store.run import Run, load_run

_COLUMNS = (
    *("p_wrong", "suspect_step", "correct", "given_correct", "answer"),
    *("n_tokens", "n_steps", "mean_energy", "last_energy", *CONFIDENCE_COLUMNS, "unmeasured"),
)


def write_scores(run: Run, folder: Path) -> Path:
    """A row for each trace that is stored with the `run`, however few were asked for this time."""
    whole, file = load_run(run.path), folder / f"{run.path.name}.csv"
    energies = whole.steps.groupby("id")["energy"].agg(mean_energy="mean", last_energy="last")
    write_csv(whole.traces.set_index("id").join(energies).filter(_COLUMNS), file, missing="")
    return file
