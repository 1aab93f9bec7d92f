"""What a chapter works on: its runs, and its method."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import pandas as pd

from sare_utils.analysis import options
from sare_utils.analysis.energies import has_energy, how_to_add
from sare_utils.analysis.options import Analysis
from sare_utils.book.parameters import REQUEST, SETTINGS, read_parameters
from sare_utils.errors import SareError
from sare_utils.locations import RECORDED, output_dir
from sare_utils.runs import selection
from sare_utils.settings import checked_settings
from sare_utils.store.comparing import first_samples, told_apart
from sare_utils.store.run import Run, load_runs


class Choices:
    """The runs and the method that a notebook's parameters choose. `variables` is its `globals()`.

    A parameter that is None, or absent, is what the first chapter or the command was last given. That
    chapter `leads`: what it is asked for is remembered. A model is loaded only if the notebook's own
    parameters ask for a run that is not stored.

    `runs` are those to analyse, with one trace of each problem, as in the paper. `all_runs` are as they are
    stored, with every sample, and with our recorded runs of thinking and of several samples. `analysis` is
    the method.
    """

    def __init__(self, variables: MutableMapping[str, Any], leads: bool = False) -> None:
        given = read_parameters(variables)
        self.out = output_dir(given.get("out"))
        self.analysis = Analysis(**{name: given[name] for name in options.PARAMETERS if name in given})
        self.initial = self.analysis  # before any `use`
        request = {name: given[name] for name in REQUEST if name in given}
        checked_settings({name: value for name, value in request.items() if name in SETTINGS})
        if "stored" in given:
            runs, self.note = selection.stored_runs(given["stored"], request), ""
        else:
            runs, self.note = selection.open_runs(request, self.out, leads)
        self.all_runs = told_apart(runs)
        as_in_paper = [run for run in runs if not _is_recorded_experiment(run)]
        self._candidates = told_apart(map(first_samples, as_in_paper or runs))
        self.use()

    def use(self, *, energy: str | Callable[..., Any] | None = None, **choices: Any) -> None:
        """Change the method for the rest of the chapter. `choices` are fields of `Analysis`.

        `energy` is a column of the steps, or a function of one step's hidden states, as for `add_energies`.
        A function loads each run's model, reads its traces once, and is stored under its own name.
        """
        if callable(energy):
            from sare_utils.runs.rereading import add_energies

            name = getattr(energy, "__name__", "")
            name = name if name.isidentifier() else "own_energy"
            self._candidates = [add_energies(run, {name: energy}) for run in self._candidates]
            energy = name
        analysis = self.analysis.using(energy=energy, **choices)
        self.runs = runs_with_energy(self._candidates, analysis)
        self.left_out = [run for run in self._candidates if run not in self.runs]
        self.analysis = analysis

    def studied(self, table: str) -> tuple[Run, pd.DataFrame]:
        """A `table` that needs the live model, and its run: one of these if any has it, or a recorded one."""

        def candidates() -> Iterator[Run]:
            yield from self.runs
            models = {run.model for run in self.runs}
            recorded = load_runs([file.parent for file in RECORDED.glob(f"*/*/{table}.parquet")])
            yield from sorted(recorded, key=lambda run: run.model not in models)

        for run in candidates():
            if (rows := run.extra(table)) is not None and len(rows):
                return run, rows
        raise SareError(f"Neither your runs nor the recorded ones in {RECORDED} have the table {table}.")


def _is_recorded_experiment(run: Run) -> bool:
    """Our runs with thinking, or with several samples, ask again what a run by the paper's protocol asks."""
    return run.is_recorded and (selection.thinks(run) or run.traces["problem_id"].duplicated().any())


def runs_with_energy(runs: list[Run], analysis: Analysis) -> list[Run]:
    """Those `runs` that have the energy of the `analysis`. It is an error if none has."""
    for run in runs:
        analysis.layer_span(run.manifest["n_layers"])
    usable = [run for run in runs if has_energy(run.steps, analysis.energy)]
    if runs and not usable:
        raise SareError(f"No run has an energy named {analysis.energy}. {how_to_add(analysis.energy)}")
    return usable
