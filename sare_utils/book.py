"""Execute the notebooks on some runs, and build the book from them."""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import yaml

from sare_utils.errors import SareError
from sare_utils.locations import SOURCES
from sare_utils.settings import Analysis
from sare_utils.status import status_page
from sare_utils.store import Run

log = logging.getLogger(__name__)
_MARKER = ".sare-book"
_FRONT = "00_front"
_COMPARING = (_FRONT, "07_rivals")


def require_free(out: Path) -> None:
    """A build replaces OUT/book, so that must be an earlier build, or nothing."""
    book = out / "book"
    if book.exists() and any(book.iterdir()) and not (book / _MARKER).exists():
        raise SareError(f"{book} holds files that are not a built book. Choose another --out.")


class _Page(NamedTuple):
    script: Path
    name: str  # of its page, and of its folders of tables and figures
    model: str | None


def build(runs: Sequence[Run], out: Path, analysis: Analysis, sources: Path = SOURCES) -> Path:
    """Build OUT/book and return its front page. A failed build leaves the last book in place."""
    require_free(out)
    for run in runs:
        analysis.layer_span(run.manifest["n_layers"])
    out.mkdir(parents=True, exist_ok=True)
    scripts = sorted((sources / "notebooks").glob("*.py"))
    editions = _editions(runs)
    parameters = {"stored": [[str(run.path), len(run.traces)] for run in runs], **asdict(analysis)}
    with tempfile.TemporaryDirectory(prefix=".build-", dir=out) as scratch:
        pages = Path(shutil.copytree(sources / "book", Path(scratch) / "pages"))
        planned = _plan(scripts, editions)
        seconds = _execute_all(planned, pages, parameters)
        (pages / "status.md").write_text(status_page(runs, seconds), encoding="utf-8")
        _list_editions(pages / "_toc.yml", editions)
        log.info("Building the book")
        command = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
        command += ["build", str(pages), "-W", "-n", "--keep-going", "-q"]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if built.returncode:
            raise SareError(f"Jupyter Book failed:\n{_without_colour(built.stderr[-4000:])}")
        (pages / "_build" / "html" / _MARKER).touch()
        if (out / "book").exists():
            (out / "book").rename(Path(scratch) / "previous")
        (pages / "_build" / "html").rename(out / "book")
        for kind in ("tables", "figures"):
            _replace_exports(planned, pages, out / kind)
    return out / "book" / "index.html"


def _editions(runs: Sequence[Run]) -> dict[str, str]:
    """Each model's full name, by a short one that no other has."""
    editions: dict[str, str] = {}
    for run in runs:
        if (model := run.manifest["generation"]["model"]) not in editions.values():
            editions[f"{run.model}-{len(editions) + 1}" if run.model in editions else run.model] = model
    return editions


def _plan(scripts: list[Path], editions: dict[str, str]) -> list[_Page]:
    """The paper's chapters once for each model, the first under the plain names, and the rest once."""
    pages = []
    for script in scripts:
        if script.stem in _COMPARING or not editions:
            pages.append(_Page(script, script.stem, None))
            continue
        for place, (short, model) in enumerate(editions.items()):
            pages.append(_Page(script, _page_name(script.stem, short) if place else script.stem, model))
    return pages


def _page_name(chapter: str, model: str) -> str:
    return f"{chapter}-{model.replace('.', '-')}"  # Sphinx would take a dot for the start of a suffix


def _list_editions(file: Path, editions: dict[str, str]) -> None:
    """Repeat the table of contents' first part for each further model."""
    if len(editions) < 2:
        return
    contents = yaml.safe_load(file.read_text(encoding="utf-8"))
    chapters, (first, *others) = contents["parts"][0], editions
    contents["parts"][:1] = [chapters | {"caption": first}] + [
        chapters
        | {
            "caption": short,
            "chapters": [{"file": _page_name(c["file"], short)} for c in chapters["chapters"]],
        }
        for short in others
    ]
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


def _execute_all(planned: list[_Page], pages: Path, parameters: dict[str, Any]) -> dict[str, float]:
    log.info("Executing %d notebooks", len(planned))
    # The kernel of this environment, and a thread each, since they run side by side.
    environment = {"JUPYTER_PREFER_ENV_PATH": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    longest_first = sorted(planned, key=lambda page: (page.model is None, page.name), reverse=True)
    with patch.dict(os.environ, environment), ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {page.name: pool.submit(_execute, page, pages, parameters) for page in longest_first}
        try:
            return {name: jobs[name].result() for name in sorted(jobs)}
        finally:
            pool.shutdown(cancel_futures=True)


def _execute(page: _Page, pages: Path, parameters: dict[str, Any]) -> float:
    import jupytext
    import nbformat
    import papermill

    began, executed = time.monotonic(), pages / f"{'index' if page.name == _FRONT else page.name}.ipynb"
    nbformat.write(jupytext.read(page.script), executed)
    declared = papermill.inspect_notebook(str(executed))
    parameters = parameters | {"model": page.model, "out": str(_results_of(page, pages))}
    try:
        notebook = papermill.execute_notebook(
            executed,
            executed,
            {name: value for name, value in parameters.items() if name in declared},
            kernel_name="python3",
            progress_bar=False,
            request_save_on_cell_execute=False,
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == SareError.__name__:
            raise SareError(f"{page.script.name}: {error.evalue}") from error
        traceback = _without_colour("\n".join(error.traceback))
        raise SareError(
            f"{page.script.name} failed in this cell:\n\n{error.source}\n\n{traceback}"
        ) from error
    # The injected cell and papermill's notes hold this machine's paths, and a page offers its notebook.
    notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.tags]
    del notebook.metadata["papermill"]
    nbformat.write(notebook, executed)
    return time.monotonic() - began


def _without_colour(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)
