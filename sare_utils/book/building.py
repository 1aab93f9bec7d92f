"""Execute the notebooks on some runs, and build the book from them."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import yaml
from filelock import FileLock

from sare_utils.analysis.options import Analysis
from sare_utils.book import notebooks, printing
from sare_utils.book.status import status_page
from sare_utils.errors import SareError
from sare_utils.locations import SOURCES
from sare_utils.store.run import Run

log = logging.getLogger(__name__)
_MARKER = ".sare-book"
_FRONT = "00_front"
_COMPARING = (_FRONT, "07_rivals", "08_steps")


@dataclass(frozen=True)
class Build:
    """How to build the book."""

    analysis: Mapping[str, Any] = field(default_factory=dict)  # the rest is left to each notebook
    edited: Path | None = None  # a folder of chapters that replace the book's own
    repository: str | None = None
    pdf: bool = False
    sources: Path = SOURCES

    def require_possible(self, out: Path) -> None:
        """Cheap, so that it can be asked before the model runs. A build replaces OUT/book."""
        book = out / "book"
        if book.exists() and any(book.iterdir()) and not (book / _MARKER).exists():
            raise SareError(f"{book} holds files that are not a built book. Choose another --out.")
        notebooks.chapter_files(self.sources, self.edited)
        if self.repository:
            notebooks.require_address(self.repository)
        if self.pdf:
            printing.find_browser()


class _Page(NamedTuple):
    script: Path
    name: str  # of its page, and of its folders of tables and figures
    model: str | None


def build(runs: Sequence[Run], out: Path, how: Build) -> Path:
    """Build OUT/book and return its front page. A failed build leaves the last book in place."""
    how.require_possible(out)
    for run in runs:
        Analysis(**how.analysis).layer_span(run.manifest["n_layers"])
    out.mkdir(parents=True, exist_ok=True)
    editions = _editions(runs)
    planned = _plan(notebooks.chapter_files(how.sources, how.edited), editions)
    parameters = {"stored": [[str(run.path), len(run.traces)] for run in runs], **how.analysis}
    with tempfile.TemporaryDirectory(prefix=".build-", dir=out) as scratch:
        pages = Path(shutil.copytree(how.sources / "book", Path(scratch) / "pages"))
        seconds = _execute_all(planned, pages, parameters, how.repository)
        (pages / "status.md").write_text(status_page(runs, seconds), encoding="utf-8")
        _complete_contents(pages / "_toc.yml", editions, planned)
        log.info("Building the book")
        html = _jupyter_book(pages, "html", "-W", "-n", "--keep-going")
        if how.pdf:
            printing.print_pdf(_jupyter_book(pages, "singlehtml") / "index.html", html / "book.pdf")
        (html / _MARKER).touch()
        with FileLock(out / ".lock"):  # another command may be finishing its own build
            if (out / "book").exists():
                (out / "book").rename(Path(scratch) / "previous")
            html.rename(out / "book")
            for kind in ("tables", "figures"):
                _replace_exports(planned, pages, out / kind)
    return out / "book" / "index.html"


def _jupyter_book(pages: Path, builder: str, *flags: str) -> Path:
    command = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    command += ["build", str(pages), "--builder", builder, "-q", *flags]
    built = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if built.returncode:
        raise SareError(f"Jupyter Book failed:\n{notebooks.without_colour(built.stderr[-4000:])}")
    return pages / "_build" / builder


def _editions(runs: Sequence[Run]) -> dict[str, str]:
    """Each model's full name, by a short one that no other has."""
    editions: dict[str, str] = {}
    for run in runs:
        if (model := run.manifest["generation"]["model"]) not in editions.values():
            editions[
                f"{run.model_title}-{len(editions) + 1}" if run.model_title in editions else run.model_title
            ] = model
    return editions


def _plan(scripts: list[Path], editions: dict[str, str]) -> list[_Page]:
    """The paper's chapters once for each model, the first under the plain names, and the rest once."""
    pages = []
    for script in scripts:
        if script.stem in _COMPARING or not editions:
            pages.append(_Page(script, script.stem, None))
            continue
        for place, (short, model) in enumerate(editions.items()):
            pages.append(_Page(script, _page_name(script.stem, short, place), model))
    return pages


def _page_name(chapter: str, model: str, place: int) -> str:
    # Sphinx would take a dot for the start of a suffix.
    return f"{chapter}-{model.replace('.', '-')}" if place else chapter


def _complete_contents(file: Path, editions: dict[str, str], planned: list[_Page]) -> None:
    """Repeat the first part for each further model, and add a part for a user's own chapters."""
    contents = yaml.safe_load(file.read_text(encoding="utf-8"))
    parts = contents["parts"]
    if len(editions) > 1:
        stems = [entry["file"] for entry in parts[0]["chapters"]]
        parts[:1] = [
            {"caption": short, "chapters": [{"file": _page_name(stem, short, place)} for stem in stems]}
            for place, short in enumerate(editions)
        ]
    listed = {_FRONT, *(entry["file"] for part in parts for entry in part["chapters"])}
    if added := [{"file": page.name} for page in planned if page.name not in listed]:
        parts.insert(-1, {"caption": "More chapters", "chapters": added})
    file.write_text(yaml.safe_dump(contents), encoding="utf-8")


def _results_of(page: _Page, pages: Path) -> Path:
    return pages.parent / "results" / page.name


def _replace_exports(planned: list[_Page], pages: Path, folder: Path) -> None:
    """Move each page's tables, or figures, into `folder`. Nothing else there is touched."""
    for stem in {page.script.stem for page in planned}:
        for earlier in [*folder.glob(f"{stem}/"), *folder.glob(f"{stem}-*/")]:
            shutil.rmtree(earlier)
    folder.mkdir(exist_ok=True)
    for page in planned:
        for made in _results_of(page, pages).glob(f"{folder.name}/*/"):
            shutil.move(made, folder / page.name)


def _execute_all(
    planned: list[_Page], pages: Path, parameters: dict[str, Any], repository: str | None
) -> dict[str, float]:
    def seconds_to_execute(page: _Page) -> float:
        began, executed = time.monotonic(), pages / f"{'index' if page.name == _FRONT else page.name}.ipynb"
        own = {"model": page.model, "out": str(_results_of(page, pages))}
        notebooks.execute(page.script, executed, parameters | own, repository)
        return time.monotonic() - began

    log.info("Executing %d notebooks", len(planned))
    # The kernel of this environment, and a thread each, since they run side by side.
    environment = {"JUPYTER_PREFER_ENV_PATH": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    longest_first = sorted(planned, key=lambda page: (page.model is None, page.name), reverse=True)
    with patch.dict(os.environ, environment), ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {page.name: pool.submit(seconds_to_execute, page) for page in longest_first}
        try:
            return {name: jobs[name].result() for name in sorted(jobs)}
        finally:
            pool.shutdown(cancel_futures=True)
