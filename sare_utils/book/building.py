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
from typing import Any

import yaml
from filelock import FileLock

from sare_utils.analysis.options import Analysis
from sare_utils.book import notebooks, printing
from sare_utils.book.choices import runs_with_energy
from sare_utils.book.exports import OLD_MARKER, OwnFiles, require_room_for_book
from sare_utils.book.status import status_page
from sare_utils.errors import SareError
from sare_utils.locations import SOURCES
from sare_utils.runs.selection import extent
from sare_utils.store.run import Run

log = logging.getLogger(__name__)
_FRONT = "00_front"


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
    how.require_possible(out)
    analysis = Analysis(**how.analysis)
    usable = runs_with_energy(list(runs), analysis)
    if left_out := [run.label for run in runs if run not in usable]:
        log.warning("Left out, since they lack %s: %s", analysis.energy, ", ".join(left_out))
    out.mkdir(parents=True, exist_ok=True)
    scripts = notebooks.chapter_files(how.sources, how.edited)
    with tempfile.TemporaryDirectory(prefix=".build-", dir=out) as folder:
        pages, results = Path(folder) / "pages", Path(folder) / "results"
        shutil.copytree(how.sources / "book", pages)
        # The command chooses the runs, whatever an edited chapter names.
        stored = [[str(run.path), *extent(run)] for run in runs]
        parameters = {"stored": stored, "model": None, "datasets": None, "out": str(results)}
        seconds = _execute_all(scripts, pages, parameters | dict(how.analysis), how.repository)
        (pages / "status.md").write_text(status_page(usable, seconds), encoding="utf-8")
        _add_own_chapters(pages / "_toc.yml", scripts)
        log.info("Building the book")
        html = _jupyter_book(pages, "html", "-W", "-n", "--keep-going")
        if how.pdf:
            printing.print_pdf(_jupyter_book(pages, "singlehtml") / "index.html", html / "book.pdf")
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


def _jupyter_book(pages: Path, builder: str, *flags: str) -> Path:
    command = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    command += ["build", str(pages), "--builder", builder, "-q", *flags]
    built = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if built.returncode:
        raise SareError(f"Jupyter Book failed:\n{notebooks.without_colour(built.stderr[-4000:])}")
    return pages / "_build" / builder


def _add_own_chapters(file: Path, scripts: list[Path]) -> None:
    contents = yaml.safe_load(file.read_text(encoding="utf-8"))
    listed = {_FRONT, *(entry["file"] for part in contents["parts"] for entry in part["chapters"])}
    if added := [{"file": script.stem} for script in scripts if script.stem not in listed]:
        contents["parts"].insert(-1, {"caption": "More chapters", "chapters": added})
    file.write_text(yaml.safe_dump(contents), encoding="utf-8")


def _execute_all(
    scripts: list[Path], pages: Path, parameters: dict[str, Any], repository: str | None
) -> dict[str, float]:
    """The front page goes last, since it shows what the chapters computed."""

    def seconds_to_execute(script: Path) -> float:
        began, name = time.monotonic(), "index" if script.stem == _FRONT else script.stem
        notebooks.execute(script, pages / f"{name}.ipynb", parameters, repository)
        return time.monotonic() - began

    log.info("Executing %d notebooks", len(scripts))
    # Later chapters take longer, so they start first.
    chapters = [script for script in reversed(scripts) if script.stem != _FRONT]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            seconds = dict(zip(chapters, pool.map(seconds_to_execute, chapters), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
    seconds |= {script: seconds_to_execute(script) for script in scripts if script.stem == _FRONT}
    return {script.stem: seconds[script] for script in scripts}
