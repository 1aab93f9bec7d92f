"""Execute the notebooks on some runs, and build the book from them."""

import logging
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock
lazy from nbformat import NotebookNode

from sare_utils.analysis.options import Analysis
from sare_utils.book import notebooks, printing
from sare_utils.book.choices import runs_with_energy
from sare_utils.book.exports import OLD_MARKER, OwnFiles, require_room_for_book
from sare_utils.book.reports import FRONT
from sare_utils.book.status import status_page
from sare_utils.locations import RECORDED, SOURCES
from sare_utils.runs.selection import extent
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import Run, run_folders

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    """How to build the book."""

    analysis: Mapping[str, Any] = field(default_factory=dict)  # the rest is left to each notebook
    edited: Path | None = None  # a folder of chapters that replace the book's own
    repository: str | None = None
    pdf: bool = False
    sources: Path = SOURCES

    def require_possible(self, out: Path) -> None:
        """Cheap, so that it can be asked before the model runs."""
        require_room_for_book(out / "book")
        notebooks.chapter_files(self.sources, self.edited)
        if self.repository:
            notebooks.require_address(self.repository)
        if self.pdf:
            printing.find_browser()


def build(runs: Sequence[Run], out: Path, how: Build) -> Path:
    """Build OUT/book and return its front page. A failed build leaves the last book in place."""
    from sare_utils.book.site import (
        Site,
    )  # which loads Matplotlib and IPython, so no other command waits for them

    how.require_possible(out)
    analysis = Analysis(**how.analysis)
    usable = runs_with_energy(list(runs), analysis)
    if left_out := [run.label for run in runs if run not in usable]:
        log.warning("Left out, since they lack %s: %s", analysis.energy, ", ".join(left_out))
    out.mkdir(parents=True, exist_ok=True)
    scripts = notebooks.chapter_files(how.sources, how.edited)
    with tempfile.TemporaryDirectory(prefix=".build-", dir=out) as folder:
        results = Path(folder) / "results"
        # The command chooses the runs, whatever an edited chapter names.
        stored = [[str(run.path), *extent(run)] for run in runs]
        parameters = {"stored": stored, "model": None, "datasets": None} | dict(how.analysis)
        executed, seconds = _execute_all(scripts, Path(folder), parameters | {"out": str(results)})
        for notebook in executed.values():
            notebooks.make_portable(
                notebook, parameters | {"stored": _for_readers(runs, out)}, how.repository
            )
        log.info("Building the book")
        site = Site(how.sources / "book", Path(folder) / "pages")
        site.add_chapters(executed, results)
        site.add_explorer(usable, analysis)
        site.add_page("status", status_page(usable, seconds))
        html = site.render(how.repository, how.pdf)
        with FileLock(out / ".lock"):  # another command may be finishing its own build
            _publish(html, results, out)
    return out / "book" / "index.html"


def _publish(html: Path, results: Path, out: Path) -> None:
    """Our earlier files give way to the new ones. Any others in those folders stay."""
    for chapter in {folder.name for folder in results.glob("*/*/")}:
        for kind in ("tables", "figures"):
            OwnFiles(out / kind / chapter, out).replace_with(results / kind / chapter)
    OwnFiles(out / "book", out).replace_with(html)
    (out / "book" / OLD_MARKER).unlink(missing_ok=True)


def _for_readers(runs: Sequence[Run], out: Path) -> str | list[list[Any]]:
    """What `stored` must be for a downloaded notebook to read the same runs, with no private path."""
    is_whole = all(
        run.is_recorded and len(run.traces) == len(RunFolder(run.path).ids("traces")) for run in runs
    )
    if is_whole and len(runs) == len(run_folders(RECORDED)):
        return "recorded"

    def relative(path: Path) -> str:
        """From where the command ran, or else from beside the output folder."""
        starts = (start for start in (Path.cwd(), out.parent) if path.is_relative_to(start) and start.name)
        return path.relative_to(next(starts, path.parent.parent)).as_posix()

    return [[relative(run.path), *extent(run)] for run in runs]


def _execute_all(
    scripts: list[Path], folder: Path, parameters: dict[str, Any]
) -> tuple[dict[str, NotebookNode], dict[str, float]]:
    """Each chapter, and its seconds. The front page goes last, since it shows what the others computed."""
    seconds = dict.fromkeys((script.stem for script in scripts), 0.0)

    def execute(script: Path) -> NotebookNode:
        began = time.monotonic()
        notebook = notebooks.execute(script, folder / f"{script.stem}.ipynb", parameters)
        seconds[script.stem] = time.monotonic() - began
        return notebook

    log.info("Executing %d notebooks", len(scripts))
    # Later chapters take longer, so they start first.
    chapters = [script for script in reversed(scripts) if script.stem != FRONT]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            executed = dict(zip(chapters, pool.map(execute, chapters), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
    executed |= {script: execute(script) for script in scripts if script.stem == FRONT}
    return {script.stem: executed[script] for script in scripts}, seconds
