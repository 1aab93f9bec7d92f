"""What every notebook does besides its subject: find its runs, and show and save its results."""

import ast
import difflib
import io
import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from IPython.display import HTML, Image, Markdown, display

from sare_utils.errors import CannotCompute, SareError
from sare_utils.latest import recall, run_and_remember
from sare_utils.locations import output_dir
from sare_utils.pipeline import ensure_runs
from sare_utils.settings import DEFAULT_DATASET, DEFAULT_MODEL, Analysis, Settings
from sare_utils.store import Run, load_run
from sare_utils.viewer import trace_html

T = TypeVar("T")
Results = Mapping[str, pd.DataFrame | pd.Series | Mapping[str, Any]]


class Chapter:
    """Reads the notebook's parameters from its `globals()`.

    The first chapter `leads`: it remembers the runs it was asked for. In a later chapter, a parameter
    left at None is what the first chapter, or `sare run`, was last given.
    """

    def __init__(self, name: str, parameters: Mapping[str, Any], leads: bool = False) -> None:
        _reject_unknown_parameters(parameters.get("In", []))
        self.out = output_dir(parameters["out"])
        self.analysis = Analysis(
            **{f.name: parameters[f.name] for f in fields(Analysis) if f.name in parameters}
        )
        runs = _open_runs(parameters, self.out, leads)
        shared = Counter(run.label for run in runs)
        self.runs: dict[str, Run] = {}
        for place, run in enumerate(runs, 1):
            label = run.label if shared[run.label] == 1 else f"{run.label} (run {place})"
            self.runs[label] = replace(run, label=label, steps=_with_layers(run, self.analysis))
        self.tables, self.figures = self.out / "tables" / name, self.out / "figures" / name
        for earlier in (self.tables, self.figures):
            shutil.rmtree(earlier, ignore_errors=True)
        listed = "; ".join(f"{label} ({len(run.traces)} traces)" for label, run in self.runs.items())
        self.say(f"*This page is computed from: {listed}.*")

    def each(self, compute: Callable[[Any], T], of: Mapping[str, Any] | None = None) -> dict[str, T]:
        """`compute` for each run, or each value in `of`, by label. Where it cannot be done, says why."""
        results = {}
        for label, value in (self.runs if of is None else of).items():
            try:
                results[label] = compute(value)
            except CannotCompute as reason:
                self.say(f"> **Cannot be computed** for {label}: {reason}.")
        return results

    def say(self, text: str) -> None:
        display(Markdown(text))

    def table(self, name: str, results: pd.DataFrame | Results, digits: int = 2) -> None:
        """Show a table, or a row or table for each run, and save it as CSV."""
        if len(results) == 0:
            return self.say("> **Cannot be computed** for any run, so there is no table.")
        if isinstance(results, pd.DataFrame):
            table = results
        elif all(isinstance(part, pd.DataFrame) for part in results.values()):
            table = pd.concat(results)
        else:
            table = pd.DataFrame([dict(row) for row in results.values()], index=list(results))
        self.save(name, table)
        shown = table.map(lambda cell: _cell_text(cell, digits)).to_html(border=0, index_names=False)
        return display(HTML(f'<div class="sare-table tex2jax_ignore mathjax_ignore">{shown}</div>'))

    def save(self, name: str, table: pd.DataFrame) -> None:
        self.tables.mkdir(parents=True, exist_ok=True)
        table.map(_spreadsheet_text).to_csv(self.tables / f"{_file_name(name)}.csv", na_rep="undefined")

    def figure(self, name: str, figure: Any) -> None:
        """Show a matplotlib figure, and save it as PNG."""
        png, title = io.BytesIO(), figure.get_suptitle()
        figure.savefig(png, format="png", dpi=170)
        self.figures.mkdir(parents=True, exist_ok=True)
        (self.figures / f"{_file_name(f'{name}-{title}')}.png").write_bytes(png.getvalue())
        display(Image(png.getvalue(), alt=f"{name.replace('_', ' ')}: {title}"))

    def trace(self, trace: pd.Series, steps: pd.DataFrame) -> None:
        display(HTML(trace_html(trace, steps)))


def measured_steps(run: Run) -> pd.DataFrame:
    """The steps that have an energy, each with its trace's `correct` and `parsed`, and `tokens_so_far`."""
    steps = run.steps.assign(tokens_so_far=run.steps.groupby("id")["n_tokens"].cumsum()).dropna(
        subset="energy"
    )
    if len(steps) < 3:
        raise CannotCompute(f"it needs 3 measured steps, and has {len(steps)}")
    return steps.merge(run.traces[["id", "correct", "parsed"]], on="id")


def spearman(x: pd.Series, y: pd.Series) -> float:
    """Rank correlation, or NaN, which a table shows as "undefined", if either side is constant."""
    both = pd.DataFrame({"x": x, "y": y}).dropna()
    return both.corr("spearman").iloc[0, 1] if both.nunique().min() > 1 else np.nan


def _open_runs(parameters: Mapping[str, Any], out: Path, leads: bool) -> list[Run]:
    if stored := parameters["stored"]:
        pairs = [each if isinstance(each, list) else [each, parameters["n"]] for each in _listed(stored)]
        return [load_run(path, n) for path, n in pairs]
    names = ["model", "datasets", *(setting.name for setting in fields(Settings))]
    given = {name: parameters[name] for name in names if parameters[name] is not None}
    last_asked, last_runs = ({}, {}) if leads else recall(out)
    if last_runs and not given and all(path.exists() for path in last_runs):
        return [load_run(path, n) for path, n in last_runs.items()]
    asked = last_asked | given
    models, datasets = (
        _listed(asked.pop("model", DEFAULT_MODEL)),
        _listed(asked.pop("datasets", DEFAULT_DATASET)),
    )
    return (run_and_remember if leads else ensure_runs)(models, datasets, out, **asked)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _with_layers(run: Run, analysis: Analysis) -> pd.DataFrame:
    if analysis.layers is None:
        return run.steps
    first, last = analysis.layer_span(run.manifest["n_layers"])
    profiles = run.steps["depth_profile"].map(lambda profile: profile[first - 1 : last - 1])
    # The other energies are stored only for the whole depth.
    whole_depth_only = dict.fromkeys(["energy_debiased", "energy_without_answer"], np.nan)
    return run.steps.assign(
        depth_profile=profiles, energy=profiles.map(np.sum).astype(float), **whole_depth_only
    )


def _reject_unknown_parameters(cells: list[str]) -> None:
    """papermill only warns of a misspelt parameter. Its cell follows ours in the kernel's history."""
    for declared, injected in pairwise(cells):
        if injected.startswith("# Parameters\n"):
            known = _assigned(declared)
            for name in sorted(_assigned(injected) - known):
                close = difflib.get_close_matches(name, known, 1) or sorted(known)
                raise SareError(f"This notebook has no parameter {name}. Did you mean {' or '.join(close)}?")


def _assigned(cell: str) -> set[str]:
    names = (node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name).strip("-")


def _cell_text(cell: object, digits: int) -> str:
    if isinstance(cell, float):
        return f"{cell:z.{digits}f}" if np.isfinite(cell) else "undefined"
    return " ".join(str(cell).split())


def _spreadsheet_text(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    cell = str(cell) if isinstance(cell, tuple) else cell
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell
