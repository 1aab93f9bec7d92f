"""Arrange an executed chapter as a page: its answer first, its set-up last, and links to its files.

Only the page is arranged. The notebook that a reader downloads keeps the order in which it ran.
"""

import base64
import re
import struct
from copy import deepcopy
from html import escape
from pathlib import Path

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from sare_utils.book import anchors

DOWNLOADS = "downloads"  # the folder of the built book that holds the tables and figures
_FORMATS = {"tables": {"csv": "CSV", "tex": "LaTeX"}, "figures": {"png": "PNG", "pdf": "PDF"}}
_FOLDED, _ONLY_OUTPUT = "hide-input", "remove-input"


def as_page(chapter: NotebookNode, results: Path, verdicts: str = "") -> NotebookNode:
    """The page of an executed `chapter`, whose files are under `results`. `verdicts` is HTML for its top."""
    page = deepcopy(chapter)
    summary, sources = (_take_outputs(page.cells, role) for role in ("summary", "sources"))
    saved = [file for cell in page.cells for file in _link_outputs(cell, results)]
    body, set_up = _without_set_up([_with_equation_anchors(cell) for cell in page.cells])
    page.cells = _with_opening(_code_after_results(body), summary, verdicts)
    if sources or set_up:
        page.cells += _foot(sources, set_up, _files_not_shown(saved, results))
    return page


def _about(output: NotebookNode) -> dict[str, str]:
    """What `Page` noted about one of its outputs."""
    metadata = output.get("metadata", {})
    return metadata.get("text/markdown") or metadata.get("text/html") or {}


def _take_outputs(cells: list[NotebookNode], role: str) -> list[str]:
    taken = []
    for cell in cells:
        for output in list(cell.get("outputs", [])):
            if _about(output).get("role") == role:
                taken.append(output.data["text/markdown"])
                cell.outputs.remove(output)
    return taken


def _link_outputs(cell: NotebookNode, results: Path) -> list[Path]:
    """Point links at pages and not notebooks, and give results their files. Returns those, less suffix."""
    saved = []
    for output in cell.get("outputs", []):
        for kind in {"text/html", "text/markdown"} & set(output.get("data", {})):
            output.data[kind] = _to_pages(output.data[kind])
        if stem := _about(output).get("saved"):
            saved.append(results / stem)
            html = _with_image_file(output.data["text/html"], stem, results).removesuffix("</div>")
            output.data["text/html"] = f'{html}<p class="sare-downloads">Download {_links(stem)}</p></div>'
    return saved


def _to_pages(html: str) -> str:
    return re.sub(r'(<a href="[\w-]+)\.ipynb', r"\1.html", html)


def _links(stem: str) -> str:
    kind, name = stem.split("/")[0], escape(Path(stem).name)
    return " ".join(
        f'<a href="{DOWNLOADS}/{escape(stem)}.{suffix}" aria-label="{name} as {label}" download>{label}</a>'
        for suffix, label in _FORMATS[kind].items()
    )


def _with_image_file(html: str, stem: str, results: Path) -> str:
    """An image that is a file loads when it comes into view, and a click on it opens that file."""
    embedded = re.search(r'<img src="data:image/png;base64,([^"]*)"( alt="[^"]*")[^>]*>', html)
    if embedded is None:
        return html
    png, address = base64.b64decode(embedded[1]), f"{DOWNLOADS}/{escape(stem)}.png"
    if png != (results / f"{stem}.png").read_bytes():  # a later figure took its name
        return html
    width, height = struct.unpack(">II", png[16:24])
    image = f'<img src="{address}"{embedded[2]} width="{width}" height="{height}" loading="lazy">'
    return html.replace(embedded[0], f'<a class="sare-enlarge" href="{address}" title="Enlarge">{image}</a>')


def _with_equation_anchors(cell: NotebookNode) -> NotebookNode:
    """An equation with a `\\tag` is the paper's of that number."""

    def marked(equation: re.Match[str]) -> str:
        numbers = re.findall(r"\\tag\{(\d+)\}", equation[0])
        marks = "".join(f'<div id="{anchors.of_paper(f"Equation {number}")}"></div>' for number in numbers)
        return f"\n{marks}\n\n{equation[0]}" if marks else equation[0]

    if cell.cell_type == "markdown":
        cell.source = re.sub(r"\$\$.*?\$\$", marked, cell.source, flags=re.DOTALL)
    return cell


def _tags(cell: NotebookNode) -> list[str]:
    return cell.metadata.get("tags", []) if cell.cell_type == "code" else []


def _without_set_up(cells: list[NotebookNode]) -> tuple[list[NotebookNode], list[str]]:
    """The set-up is the parameters, and the folded cell that makes the `Page`. What it shows stays."""
    body, set_up = [], []
    for cell in cells:
        tags = _tags(cell)
        if {"parameters", "injected-parameters"} & set(tags) or (_FOLDED in tags and "Page(" in cell.source):
            set_up.append(cell.source)
            body += _shown(cell.outputs)
        else:
            body.append(cell)
    return body, set_up


def _code_after_results(cells: list[NotebookNode]) -> list[NotebookNode]:
    """Folded cells that follow one another share one fold, below all that they show."""
    arranged, waiting = [], []
    for cell in cells:
        if _FOLDED in _tags(cell):
            arranged += _shown(cell.outputs)
            waiting.append(cell.source)
        else:
            arranged += [_folded(waiting), cell] if waiting else [cell]
            waiting = []
    return [*arranged, _folded(waiting)] if waiting else arranged


def _with_opening(cells: list[NotebookNode], summary: list[str], verdicts: str) -> list[NotebookNode]:
    titles = (at for at, cell in enumerate(cells) if cell.cell_type == "markdown" and cell.source[:2] == "# ")
    if not (summary or verdicts) or (at := next(titles, None)) is None:
        return cells
    title, _, introduction = cells[at].source.partition("\n")
    opening = _to_pages("\n\n".join(['<div class="sare-summary">', *summary, verdicts, "</div>"]))
    parts = [new_markdown_cell(title), *_said(opening), new_markdown_cell(introduction)]
    return [*cells[:at], *parts, *cells[at + 1 :]]


def _files_not_shown(shown: list[Path], results: Path) -> list[str]:
    """The tables that a chapter saved beside those that it shows."""
    folders = {results / "tables" / stem.parent.name for stem in shown}
    stems = sorted(file.with_suffix("") for folder in folders for file in folder.glob("*.csv"))
    return [stem.relative_to(results).as_posix() for stem in stems if stem not in shown]


def _foot(sources: list[str], set_up: list[str], tables: list[str]) -> list[NotebookNode]:
    said = list(dict.fromkeys(sources))
    if tables:
        items = "".join(f"<li>{escape(Path(stem).name)} {_links(stem)}</li>" for stem in tables)
        said.append(
            f'<details class="sare-downloads"><summary>More tables</summary><ul>{items}</ul></details>'
        )
    if set_up:
        said.append(
            "To download this page as a notebook, choose *Notebook* at its top. In its code, `choices` holds "
            "the runs and the method, and `page` shows the results. Its parameters and imports are below."
        )
    foot = _said("\n\n".join(['<div class="sare-foot">', *said, "</div>"]))
    return [new_markdown_cell("## About this page"), *foot, *([_folded(set_up)] if set_up else [])]


def _said(markdown: str) -> list[NotebookNode]:
    return _shown([new_output("display_data", {"text/markdown": markdown})])


def _shown(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """The cell has some code, since MyST-NB drops the output of an empty one."""
    return [new_code_cell("pass", outputs=outputs, metadata={"tags": [_ONLY_OUTPUT]})] if outputs else []


def _folded(sources: list[str]) -> NotebookNode:
    return new_code_cell("\n\n".join(sources), metadata={"tags": [_FOLDED]})
