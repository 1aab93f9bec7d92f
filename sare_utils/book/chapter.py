"""What every notebook does besides its subject: find its runs, and show and save its results."""

import ast
import base64
import difflib
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from IPython.display import HTML, Markdown, display

from sare_utils.analysis import paper_tables
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.ranking import FEW, Ranking, has_few
from sare_utils.book import tables
from sare_utils.book.viewer import trace_html
from sare_utils.errors import CannotCompute, SareError
from sare_utils.inputs import hub
from sare_utils.locations import RECORDED, output_dir
from sare_utils.runs.selection import listed, open_runs
from sare_utils.settings import Settings
from sare_utils.store.folder import replacing
from sare_utils.store.run import Run, load_run, load_runs

T = TypeVar("T")


class Chapter:
    """Reads the notebook's parameters from its `globals()`.

    The first chapter `leads`: it remembers the runs it was asked for. In a later chapter, a parameter
    left at None is what the first chapter, or the command, was last given. Of the recorded runs, a
    chapter shows one model's, unless it `compares` them.
    """

    def __init__(
        self, name: str, parameters: Mapping[str, Any], leads: bool = False, compares: bool = False
    ) -> None:
        _reject_unknown_parameters(parameters.get("In", []))
        self.out = output_dir(parameters["out"])
        self.analysis = Analysis(
            **{f.name: parameters[f.name] for f in fields(Analysis) if f.name in parameters}
        )
        runs = _told_apart(_open(parameters, self.out, leads))
        self.all_runs = {run.label: replace(run, steps=_with_layers(run, self.analysis)) for run in runs}
        self.is_recorded = all(run.is_recorded for run in runs)
        models = [hub.model_name(model) for model in listed(parameters["model"] or [])]
        if self.is_recorded and not (models or compares):
            models = [runs[0].manifest["generation"]["model"]]
        own = [r for r in self.all_runs.values() if not models or r.manifest["generation"]["model"] in models]
        if not own:
            raise SareError(f"None of the stored runs is of {' or '.join(models)}.")
        self.models = list(dict.fromkeys(run.model_title for run in own))
        # With one model, a dataset's name is label enough.
        self.runs = {run.dataset_title if len(self.models) == 1 else run.label: run for run in own}
        self.tables, self.figures = self.out / "tables" / name, self.out / "figures" / name
        for earlier in (self.tables, self.figures):
            shutil.rmtree(earlier, ignore_errors=True)

    def say_sources(self) -> None:
        parts = [
            f"{model} on "
            + in_words(
                f"{r.dataset_title} ({len(r.traces)} traces)"
                for r in self.runs.values()
                if r.model_title == model
            )
            for model in self.models
        ]
        self.say(f"*Computed from {'recorded ' * self.is_recorded}runs of {'; '.join(parts)}.*")
        for notice in dict.fromkeys(run.authorship for run in self.runs.values() if run.authorship):
            self.say(f"> {notice}")

    def each(self, compute: Callable[[Any], T], of: Mapping[str, Any] | None = None) -> dict[str, T]:
        """`compute` for each run, or each value in `of`, by label. Where it cannot be done, says why."""
        results = {}
        for label, value in (self.runs if of is None else of).items():
            try:
                results[label] = compute(value)
            except CannotCompute as reason:
                self.say(f"> **Cannot be computed** for {label}: {reason}.")
        return results

    def counted(self, rankings: Mapping[str, Ranking]) -> dict[str, Ranking]:
        """The rankings that go into means. Names those that do not."""
        enough = {label: ranking for label, ranking in rankings.items() if not has_few(ranking.wrong)}
        if few := [label for label in rankings if label not in enough]:
            self.say(f"*Left out of means, with under {FEW} right or {FEW} wrong answers: {in_words(few)}.*")
        return enough

    def studied(self, table: str) -> tuple[Run, pd.DataFrame]:
        """A table that needs the live model: this page's if a run has it, or else a recorded one."""

        def candidates() -> Iterator[Run]:
            yield from self.runs.values()
            holders = [file.parent for file in sorted(RECORDED.glob(f"*/*/{table}.parquet"))]
            yield from sorted(load_runs(holders), key=lambda run: run.model_title not in self.models)

        for run in candidates():
            if (rows := run.extra(table)) is not None and len(rows):
                return run, rows
        raise SareError(f"Neither your runs nor the recorded ones in {RECORDED} have the table {table}.")

    def say(self, text: str) -> None:
        display(Markdown(text))

    def table(self, name: str, results: tables.Results, caption: str, digits: int = 2) -> None:
        """Show a table, or a row or table for each run, and save it."""
        if len(results) == 0:
            return self.say("> **Cannot be computed** for any run, so there is no table.")
        self.save(name, results, caption, digits)
        return display(HTML(tables.to_html(tables.as_table(results), caption, digits)))

    def printed(self, metric: str, *numbers: int) -> None:
        """Some of the paper's own tables, with the dummy added, folded away."""
        shown = ""
        for number in numbers:
            table = paper_tables.with_dummy(number).dropna()
            caption = (
                f"Table {number}, as printed: {metric} for {table.index[0][0]}. The last column is ours."
            )
            self.save(f"table_{number}_printed", table.droplevel("model"), caption, 3)
            shown += tables.to_html(table.droplevel("model"), caption, 3)
        summary = f"The paper's Tables {numbers[0]} to {numbers[-1]}, with the dummy added"
        display(HTML(f'<details class="sare-printed"><summary>{summary}</summary>{shown}</details>'))

    def save(self, name: str, results: tables.Results, caption: str, digits: int = 2) -> None:
        """Save a table as CSV and LaTeX."""
        if len(results):
            table, stem = tables.as_table(results), _file_name(name)
            tables.write_csv(table, self.tables / f"{stem}.csv")
            with replacing(self.tables / f"{stem}.tex") as draft:
                draft.write_text(tables.to_latex(table, caption, digits), encoding="utf-8")

    def figure(self, name: str, draw: Callable[..., Any], data: Any, caption: str, **options: Any) -> None:
        """Show `draw(data, **options)`, and save it as PNG and PDF."""
        if len(data) == 0:
            return self.say("> **Cannot be computed** for any run, so there is no figure.")
        figure, stem = draw(data, **options), _file_name(name)
        for suffix in ("png", "pdf"):
            with replacing(self.figures / f"{stem}.{suffix}") as draft:
                figure.savefig(draft, format=suffix, dpi=170)
            figure.set_layout_engine("none")  # laid out once is enough
        png = base64.b64encode((self.figures / f"{stem}.png").read_bytes()).decode()
        shows = (draw.__doc__ or name).splitlines()[0]
        return display(
            HTML(
                '<figure class="sare-figure tex2jax_ignore mathjax_ignore">'
                f'<img src="data:image/png;base64,{png}" alt="{escape(shows)}" '
                'style="width:100%;max-width:50em">'
                f"<figcaption>{escape(caption)}</figcaption></figure>"
            )
        )

    def trace(self, run: Run, trace_id: str, steps: pd.DataFrame | None = None) -> None:
        trace = run.traces[run.traces["id"] == trace_id].iloc[0]
        display(HTML(trace_html(trace, run.steps if steps is None else steps, self.first_layer(run))))

    def first_layer(self, run: Run) -> int:
        return self.analysis.layer_span(run.manifest["n_layers"])[0]


def in_words(items: Iterable[str], none: str = "no run") -> str:
    """`a, b and c`."""
    *rest, last = [*items] or [none]
    return f"{', '.join(rest)} and {last}" if rest else last


def span(values: Iterable[float], form: str = ".2f") -> str:
    """The least and the greatest, as text for a sentence."""
    known = [value for value in values if np.isfinite(value)]
    if not known:
        return "undefined"
    form = form.replace(".", "z.")  # no minus sign on a zero
    return " to ".join(dict.fromkeys(format(end, form) for end in (min(known), max(known))))


def _open(parameters: Mapping[str, Any], out: Path, leads: bool) -> list[Run]:
    if stored := parameters["stored"]:
        pairs = [each if isinstance(each, list) else [each, parameters["n"]] for each in listed(stored)]
        return [load_run(path, n) for path, n in pairs]
    names = ["model", "datasets", "trace_file", "request_file", *(field.name for field in fields(Settings))]
    return open_runs({name: parameters[name] for name in names if parameters[name] is not None}, out, leads)


def _told_apart(runs: list[Run]) -> list[Run]:
    shared = Counter(run.label for run in runs)
    return [
        run if shared[run.label] == 1 else replace(run, dataset_title=f"{run.dataset_title} (run {place})")
        for place, run in enumerate(runs, 1)
    ]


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
