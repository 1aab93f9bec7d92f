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
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

from sare_utils.errors import SareError
from sare_utils.locations import SOURCES
from sare_utils.settings import Analysis
from sare_utils.store import Run

log = logging.getLogger(__name__)
_MARKER = ".sare-book"


def require_free(out: Path) -> None:
    """A build replaces OUT/book, so that must be an earlier build, or nothing."""
    book = out / "book"
    if book.exists() and any(book.iterdir()) and not (book / _MARKER).exists():
        raise SareError(f"{book} holds files that are not a built book. Choose another --out.")


def build(runs: Sequence[Run], out: Path, analysis: Analysis, sources: Path = SOURCES) -> Path:
    """Build OUT/book and return its front page. A failed build leaves the last book in place."""
    require_free(out)
    for run in runs:
        analysis.layer_span(run.manifest["n_layers"])
    out.mkdir(parents=True, exist_ok=True)
    stored = [[str(run.path), len(run.traces)] for run in runs]
    parameters = {"stored": stored, "out": str(out), **asdict(analysis)}
    with tempfile.TemporaryDirectory(prefix=".build-", dir=out) as scratch:
        pages = Path(shutil.copytree(sources / "book", Path(scratch) / "pages"))
        seconds = _execute_all(sorted((sources / "notebooks").glob("*.py")), pages, parameters)
        (pages / "status.md").write_text(_status_page(runs, seconds), encoding="utf-8")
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
    return out / "book" / "index.html"


def _execute_all(scripts: list[Path], pages: Path, parameters: dict[str, Any]) -> dict[str, float]:
    log.info("Executing %d notebooks", len(scripts))
    # The kernel of this environment, and a thread each, since they run side by side.
    environment = {"JUPYTER_PREFER_ENV_PATH": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with patch.dict(os.environ, environment), ThreadPoolExecutor(os.cpu_count()) as pool:
        # The last chapters take longest.
        jobs = {script.stem: pool.submit(_execute, script, pages, parameters) for script in reversed(scripts)}
        return {name: jobs[name].result() for name in sorted(jobs)}


def _execute(script: Path, pages: Path, parameters: dict[str, Any]) -> float:
    import jupytext
    import nbformat
    import papermill

    began, executed = time.monotonic(), pages / f"{script.stem}.ipynb"
    nbformat.write(jupytext.read(script), executed)
    declared = papermill.inspect_notebook(str(executed))
    given = {name: value for name, value in parameters.items() if name in declared}
    try:
        notebook = papermill.execute_notebook(
            executed,
            executed,
            given,
            kernel_name="python3",
            progress_bar=False,
            request_save_on_cell_execute=False,
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        traceback = _without_colour("\n".join(error.traceback))
        raise SareError(f"{script.name} failed in this cell:\n\n{error.source}\n\n{traceback}") from error
    # The injected cell and papermill's notes hold this machine's paths, and a page offers its notebook.
    notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.tags]
    del notebook.metadata["papermill"]
    nbformat.write(notebook, executed)
    return time.monotonic() - began


def _without_colour(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def _status_page(runs: Sequence[Run], seconds: dict[str, float]) -> str:
    lines = ["# Status", "", "What this copy of the book was computed from.", "", "## Runs", ""]
    lines += ["| Run | Traces | Revision | dtype | Engine | Device | torch, transformers | Model time |"]
    lines += ["|---" * 8 + "|"]
    for run in runs:
        settings, machine = run.manifest["generation"], run.manifest["computed_on"][-1]
        cells = [settings["revision"][:8], settings["dtype"], machine["engine"].split()[0], machine["device"]]
        cells += [f"{machine['versions']['torch']}, {machine['versions']['transformers']}"]
        shown = " | ".join(re.sub(r"[^\w .,()+-]", "", cell) for cell in cells)
        lines += [f"| {run.label} | {len(run.traces)} | {shown} | {run.manifest.get('seconds', 0):.0f} s |"]
    lines += ["", "Model time covers every trace in a run's folder, which may hold more than are shown."]
    lines += ["", "## Notebooks", "", "| Notebook | Seconds |", "|---|---|"]
    lines += [f"| `{name}` | {taken:.1f} |" for name, taken in seconds.items()]
    lines += ["", "## Libraries", "", "| Library | Version |", "|---|---|"]
    libraries = ("sare-utils", "numpy", "pandas", "scikit-learn", "papermill", "jupyter-book")
    lines += [f"| {name} | {version(name)} |" for name in libraries]
    return "\n".join(lines) + "\n"
