"""Show a chapter's results, and save them."""

import base64
import re
from collections.abc import Callable, Iterable, Mapping
from html import escape
from io import BytesIO
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import HTML, Markdown, display
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from sare_utils.analysis.claims import claims
from sare_utils.analysis.energies import how_to_add, with_energy
from sare_utils.analysis.ranking import FEW, Ranking, has_few
from sare_utils.analysis.verdicts import judge
from sare_utils.book import anchors, reports, style, tables, verdict_chart, verdict_section
from sare_utils.book.choices import Choices
from sare_utils.book.exports import OwnFiles
from sare_utils.book.sentences import in_words
from sare_utils.book.viewer import STYLE, Viewer
from sare_utils.errors import CannotCompute, SareError
from sare_utils.inputs.problems import digest
from sare_utils.store.comparing import by_model
from sare_utils.store.run import Run

Answered = str | Iterable[str]


class Page:
    """Shows the results of the chapter `name`, such as "04_profiles", which works on these `choices`.

    It starts by saying which runs they are, unless `quiet`. Tables and figures are also saved, in the
    chapter's folders under OUT/tables and OUT/figures, in place of its earlier ones for the same models.
    """

    def __init__(self, name: str, choices: Choices, quiet: bool = False) -> None:
        self.choices = choices
        owner = digest(sorted({run.model for run in choices.all_runs}))
        self.folder = _folder_for(_file_name(name), owner, choices)
        self._tables = OwnFiles(choices.out / "tables" / self.folder, choices.out)
        self._figures = OwnFiles(choices.out / "figures" / self.folder, choices.out)
        self._tables.clear(owner)
        self._figures.clear(owner)
        parameters = reports.changed_parameters(choices.initial)
        self._report = reports.Report(name, reports.basis_of(choices), parameters)
        self._save_report()
        self._said_left_out: list[Run] = []
        style.use_book_style()
        if not quiet:
            self.say_sources()
        if self.folder != _file_name(name):
            self.say(f"*The tables and figures for these models are saved in folders named `{self.folder}`.*")

    def say(self, text: str) -> None:
        """Show some Markdown `text`."""
        display(Markdown(text))

    def summary(self, text: str) -> None:
        """Show the chapter's answer, as Markdown `text`. The book lifts it to the top of the page."""
        display(Markdown(text, metadata={"role": "summary"}))

    def say_sources(self) -> None:
        """Say which runs the chapter works on."""
        runs = self.choices.runs
        models = [
            f"{model} on " + in_words(f"{run.dataset_title} ({len(run.traces)} traces)" for run in own)
            for model, own in by_model(dict.fromkeys(runs)).items()
        ]
        kind = "recorded runs" if all(run.is_recorded for run in runs) else "runs"
        text = f"Computed from {kind} of {'; '.join(models)}."
        used = {run.path for run in [*runs, *self.choices.left_out]}
        if further := [run.label for run in self.choices.all_runs if run.path not in used]:
            text += f" Sections on several answers, or on thinking, use {in_words(further)}."
        display(Markdown(text, metadata={"role": "sources"}))
        for notice in dict.fromkeys([self.choices.note, *(run.authorship for run in runs)]):
            if notice:
                self.say(f"> {notice}")
        self._say_left_out()

    def _say_left_out(self) -> None:
        left_out, energy = self.choices.left_out, self.choices.analysis.energy
        if left_out and left_out != self._said_left_out:
            names = in_words(run.label for run in left_out)
            self.say(f"> **Left out**, since they lack `{energy}`: {names}. {how_to_add(energy)}")
        self._said_left_out = left_out

    def each[T](self, compute: Callable[[Any], T], of: Mapping[Any, Any] | None = None) -> dict[Any, T]:
        """`compute(run)` for each run, or `compute(value)` for each value `of` an earlier result, by run.

        Where the data is too little, it says so and leaves that run out.
        """
        self._say_left_out()
        results = {}
        for key, value in ({run: run for run in self.choices.runs} if of is None else of).items():
            try:
                results[key] = compute(value)
            except CannotCompute as reason:
                self.say(f"> **Cannot be computed** for {getattr(key, 'label', key)}: {reason}.")
        return results

    def counted(self, rankings: Mapping[Run, Ranking]) -> dict[Run, Ranking]:
        """Those `rankings` that have enough right and wrong answers to go into a mean. Names the rest."""
        enough = {run: ranking for run, ranking in rankings.items() if not has_few(ranking.wrong)}
        if few := [run.label for run in rankings if run not in enough]:
            self.say(f"*Left out of means, with under {FEW} right or {FEW} wrong answers: {in_words(few)}.*")
        return enough

    def table(
        self, name: str, results: tables.Results, caption: str, digits: int = 2, *, paper: Answered = ()
    ) -> None:
        """Show `results` as a table under a `caption`, to so many `digits`, and `save` it as `name`.

        `paper` names what it answers in the paper, such as "Table 4", or lists several.
        """
        if len(results) == 0:
            self.say("> **Cannot be computed** for any run, so there is no table.")
            return
        self.save(name, results, caption, digits)
        html = tables.to_html(tables.as_table(results), caption, digits)
        self._show("tables", name, html, paper)

    def save(self, name: str, results: tables.Results, caption: str, digits: int = 2) -> None:
        """Save `results` as `name`: in full as CSV, and as LaTeX with a `caption`, to so many `digits`.

        They are a DataFrame, or a dict with a row or a DataFrame for each run.
        """
        if len(results):
            table, stem = tables.as_table(results), _file_name(name)
            self._tables.write(f"{stem}.csv", tables.to_csv(table).encode())
            self._tables.write(f"{stem}.tex", tables.to_latex(table, caption, digits).encode())

    def name_for(self, name: str, run: Run) -> str:
        """The `name` of a table or figure that each `run` has one of."""
        several_models = len({each.checkpoint for each in self.choices.runs}) > 1
        return f"{name}-{run.label if several_models else run.dataset_title}"

    def figure(self, name: str, drawn: Figure | Axes, caption: str, *, paper: Answered = ()) -> None:
        """Show what was `drawn` above a `caption`, and save it as `name`, in PNG and PDF.

        `paper` names what it answers in the paper, such as "Figure 1", or lists several.
        """
        figure: Any = drawn if isinstance(drawn, Figure) else drawn.figure
        plt.close(figure)  # or Jupyter would show it again
        if not figure.axes:
            self.say("> **Cannot be computed** for any run, so there is no figure.")
            return
        images = {}
        for suffix in ("png", "pdf"):
            images[suffix] = BytesIO()
            # A figure with no layout of its own may have labels outside its edge.
            edge = "tight" if figure.get_layout_engine() is None else None
            figure.savefig(images[suffix], format=suffix, dpi=200, bbox_inches=edge)
            if edge is None:
                figure.set_layout_engine("none")  # laid out once is enough
            self._figures.write(f"{_file_name(name)}.{suffix}", images[suffix].getvalue())
        png = base64.b64encode(images["png"].getvalue()).decode()
        html = (
            '<figure class="sare-figure tex2jax_ignore mathjax_ignore">'
            f'<img src="data:image/png;base64,{png}" alt="{escape(_alt_text(figure))}" '
            f'style="width:100%;max-width:620px"><figcaption>{escape(caption)}</figcaption></figure>'
        )
        self._show("figures", name, html, paper)

    def _show(self, kind: str, name: str, html: str, paper: Answered) -> None:
        """With its anchors, and with where its files are, for the book's download links."""
        answered = [paper] if isinstance(paper, str) else list(paper)
        answered = [item for item in answered if item not in self._report.answers]
        if answered:
            self._report.answers += answered
            self._save_report()
        marks = "".join(f'<span id="{anchors.of_paper(item)}"></span>' for item in answered)
        stem = _file_name(name)
        html = f'<div class="sare-result" id="{anchors.of_result(kind, stem)}">{marks}{html}</div>'
        display(HTML(html, metadata={"saved": f"{kind}/{self.folder}/{stem}"}))

    def trace(self, run: Run, trace_id: str, steps: pd.DataFrame | None = None) -> None:
        """Show the trace `trace_id` of a `run`. `steps` replace the run's, say to show their states."""
        analysis = self.choices.analysis
        if steps is None:
            steps = with_energy(run.steps, analysis) if run in self.choices.runs else run.steps
        display(HTML(STYLE + Viewer(run, steps, analysis).html(trace_id)))

    def compare(self, what: str, ours: ArrayLike, library: ArrayLike) -> None:
        """Say whether `ours`, a chapter's own result for `what`, equals the `library`'s.

        A difference is no error: it is how an edit shows. The front page is told of it.
        """
        ours, library = np.asarray(ours, float), np.asarray(library, float)
        edit = f"its own {what}"
        self._report.edits = [other for other in self._report.edits if other != edit]
        if ours.shape == library.shape and np.allclose(ours, library, equal_nan=True):
            self.say(f"✓ This agrees with the library's {what}.")
        else:
            self.say(f"> **Edited.** This differs from the library's {what}.")
            self._report.edits.append(edit)
        self._save_report()

    def headline(self, text: str) -> None:
        """Show some Markdown `text`, and hand it to the front page too."""
        if text not in self._report.headlines:
            self._report.headlines.append(text)
        anchor = anchors.of_headline(self._report.chapter, self._report.headlines.index(text))
        self._say_at(anchor, "sare-headline", text)
        self._save_report()

    def verdict(self, claim: str, evidence: Mapping[Run, Any], **definitions: Any) -> None:
        """Judge the `claim` with that key on the `evidence` of each run, and hand that to the front page.

        `definitions` replace the library's, such as `statistic=` the chapter's own function.
        """
        if claim not in claims():
            raise SareError(f"There is no claim {claim}. The claims are: {', '.join(claims())}.")

        def evidence_of(run: Run) -> Any:
            if run not in evidence:
                raise CannotCompute("it has no result")
            return evidence[run]

        judgements, about = judge(claim, self.choices.runs, evidence_of, **definitions), claims()[claim]
        self._report.verdicts[claim] = [judgement.row() for judgement in judgements]
        self._save_report()
        said = f"**The verdict on “{about.title}”**\n\n{verdict_section.verdict_sentences(judgements)}"
        self._say_at(anchors.of_verdict(claim), "sare-verdict", said)
        if tested := [judgement for judgement in judgements if judgement.readings]:
            self.table(f"verdict-{claim}", *verdict_section.verdict_table(about, tested), about.digits)
            if drawn := verdict_section.margins_figure(about, tested):
                self.figure(f"margins-{claim}", *drawn)

    def verdict_chart(self, verdicts: pd.DataFrame) -> None:
        """Show a table of `verdicts`, like that of `sare.verdicts`, as a chart that links to the evidence."""
        columns = ["value", "low", "high", "control", "bar", "margin", "margin_low", "margin_high", "verdict"]
        table = verdicts.set_index(["model", "claim"])[columns]
        self.save("verdicts", table, "The verdict on each of the paper's claims, for each model.", 3)
        self._show("tables", "verdicts", verdict_chart.chart(verdicts), ())

    def _say_at(self, anchor: str, style_class: str, text: str) -> None:
        self.say(f'<div class="{style_class}" id="{anchor}">\n\n{text}\n\n</div>')

    def _save_report(self) -> None:
        self._report.method = reports.changed_method(self.choices.analysis)
        self._tables.write(reports.FILE, self._report.as_bytes())


def _folder_for(chapter: str, owner: str, choices: Choices) -> str:
    """The chapter's plain name, unless that folder holds other models' results."""
    models = _file_name("-".join(dict.fromkeys(run.model_title for run in choices.all_runs)))[:100]
    for name in (chapter, f"{chapter}-{models}"):
        if OwnFiles(choices.out / "tables" / name, choices.out).owner in (None, owner):
            return name
    return f"{chapter}-{models}-{owner[:8]}"


def _alt_text(figure: Figure) -> str:
    last = figure.axes[-1]
    labels = [figure.get_supylabel() or last.get_ylabel(), figure.get_supxlabel() or last.get_xlabel()]
    plotted = " against ".join(" ".join(label.replace("$", "").split()) for label in labels if label)
    return f"A chart of {plotted}." if plotted else "A diagram, which the caption describes."


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name).strip("-.")
