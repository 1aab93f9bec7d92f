"""Turn executed chapters and the manual's pages into the web site, and its PDF."""

import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import nbformat
import yaml

from sare_utils.analysis.options import Analysis
from sare_utils.book import layout, printing, reports
from sare_utils.book.explorer import write_explorer
from sare_utils.book.kernel import COLLECT_SELDOM
from sare_utils.book.notebooks import without_colour
from sare_utils.book.verdict_chart import in_brief
from sare_utils.errors import SareError
from sare_utils.store.run import Run

_BESIDE_THE_PAGES = "_extra"  # Sphinx copies what it holds into the site
_TRACES = "traces"  # the explorer's folder
_FROM_SOURCE = """\
The source is at <{address}>. This installs the package from there, with no clone:

```sh
pip install "git+{repository}"
```"""


class Site:
    """The site's sources in `folder`, which starts as a copy of the `manual`'s."""

    def __init__(self, manual: Path, folder: Path) -> None:
        self._folder = folder
        self._notebooks: dict[str, nbformat.NotebookNode] = {}
        shutil.copytree(manual, folder)
        (folder / _BESIDE_THE_PAGES).mkdir()

    def add_page(self, name: str, markdown: str) -> None:
        (self._folder / f"{name}.md").write_text(markdown, encoding="utf-8")

    def add_chapters(self, executed: Mapping[str, nbformat.NotebookNode], results: Path) -> None:
        """Add the `executed` notebooks, by name, with the tables and figures under `results`."""
        verdicts = {report.chapter: report.verdicts for report in reports.read_all(results)}
        for chapter, notebook in executed.items():
            name = "index" if chapter == reports.FRONT else chapter
            page = layout.as_page(notebook, results, in_brief(verdicts.get(chapter, {})))
            nbformat.write(page, self._folder / f"{name}.ipynb")
            self._notebooks[name] = notebook
        if results.exists():
            downloads = self._folder / _BESIDE_THE_PAGES / layout.DOWNLOADS
            shutil.copytree(results, downloads, ignore=shutil.ignore_patterns(".*"))
        self._list_own_chapters()

    def _list_own_chapters(self) -> None:
        """Those that the contents lack go after the book's own."""
        file = self._folder / "_toc.yml"
        contents = yaml.safe_load(file.read_text(encoding="utf-8"))
        part_of = {page["file"]: at for at, part in enumerate(contents["parts"]) for page in part["chapters"]}
        if added := [{"file": name} for name in self._notebooks if name not in (*part_of, "index")]:
            last = max((part_of[name] for name in self._notebooks if name in part_of), default=0)
            contents["parts"].insert(last + 1, {"caption": "More chapters", "chapters": added})
        file.write_text(yaml.safe_dump(contents), encoding="utf-8")

    def add_explorer(self, runs: Sequence[Run], analysis: Analysis) -> None:
        html = write_explorer(runs, analysis, self._folder / _BESIDE_THE_PAGES / _TRACES)
        self._fill("explorer", f"```{{raw}} html\n{html}\n```")

    def _fill(self, name: str, markdown: str) -> None:
        """A manual page marks with the comment `<!-- name -->` where the build adds to it."""
        for page in self._folder.glob("*.md"):
            text = page.read_text(encoding="utf-8")
            page.write_text(text.replace(f"<!-- {name} -->", markdown), encoding="utf-8")

    def render(self, repository: str | None, pdf: bool) -> Path:
        """Returns the site's folder. Its pages link to the `repository` and to a `pdf`, if there are any."""
        address = repository and repository.partition("@")[0]
        if repository:
            self._fill("source", _FROM_SOURCE.format(address=address, repository=repository))
        file = self._folder / "_config.yml"
        config = yaml.safe_load(file.read_text(encoding="utf-8"))
        sphinx = config.setdefault("sphinx", {}).setdefault("config", {})
        sphinx["html_extra_path"] = [_BESIDE_THE_PAGES]
        sphinx.setdefault("html_context", {}).update(source_address=address, has_pdf=pdf)
        file.write_text(yaml.safe_dump(config), encoding="utf-8")
        html = self._jupyter_book("html", "-W", "-n", "--keep-going")
        for name, notebook in self._notebooks.items():
            nbformat.write(notebook, html / "_sources" / f"{name}.ipynb")
        if pdf:
            printing.print_pdf(
                _for_printing(self._jupyter_book("singlehtml") / "index.html"), html / "book.pdf"
            )
        return html

    def _jupyter_book(self, builder: str, *flags: str) -> Path:
        command = [sys.executable, "-c", f"{COLLECT_SELDOM}; from jupyter_book.cli.main import main; main()"]
        command += ["build", str(self._folder), "--builder", builder, "-q", *flags]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if built.returncode:
            raise SareError(f"Jupyter Book failed:\n{without_colour(built.stderr[-4000:])}")
        return self._folder / "_build" / builder


def _for_printing(page: Path) -> Path:
    """On one page, every link between chapters is to an anchor, and no link may name the build's folder."""
    html = page.read_text(encoding="utf-8").replace(' loading="lazy"', "")
    html = re.sub(r'href="[\w-]+\.html#', 'href="#', html)
    html = re.sub(r'href="([\w-]+)\.html"', r'href="#document-\1"', html)
    page.write_text(re.sub(rf' href="({layout.DOWNLOADS}|{_TRACES})/[^"]*"', "", html), encoding="utf-8")
    return page
