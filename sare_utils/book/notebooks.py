"""The chapters as files: copy them out for editing, read them back, and execute one."""

import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any

lazy from nbformat import NotebookNode

from sare_utils.errors import SareError
from sare_utils.locations import SOURCES

_AS_ON_THE_PAGE = "# The runs and the method of the book's page. To choose your own, delete this cell."
_INSTALL = """\
# Installs the book's package where it is missing, as on Colab.
from importlib.util import find_spec

if find_spec("sare_utils") is None:
    %pip install --quiet "git+{repository}"\
"""


def copy_out(folder: Path) -> list[Path]:
    """Give `folder` each chapter as a paired script and notebook. Returns the new files: none is replaced."""
    import jupytext

    folder.mkdir(parents=True, exist_ok=True)
    before = set(folder.iterdir())
    for original in sorted((SOURCES / "notebooks").glob("*.py")):
        script, notebook = folder / original.name, folder / f"{original.stem}.ipynb"
        if not notebook.exists():
            if not script.exists():
                shutil.copyfile(original, script)
            jupytext.write(jupytext.read(script), notebook)
            # Jupytext takes a notebook that is newer than its script for an edit.
            os.utime(notebook, ns=(script.stat().st_atime_ns, script.stat().st_mtime_ns))
    return sorted(set(folder.iterdir()) - before)


def chapter_files(sources: Path, edited: Path | None) -> list[Path]:
    """The book's chapters, replaced or added to by those in `edited`. Of a pair, the later one counts."""
    chapters = {script.stem: script for script in (sources / "notebooks").glob("*.py")}
    if edited:
        own = [*edited.glob("[0-9][0-9]_*.ipynb"), *edited.glob("[0-9][0-9]_*.py")]
        if not own:
            raise SareError(
                f"{edited} holds no chapter, such as 02_energy.py. `sare notebooks` copies them out."
            )
        chapters |= {file.stem: file for file in sorted(own, key=lambda file: file.stat().st_mtime)}
    return [chapters[stem] for stem in sorted(chapters)]


def require_address(repository: str) -> None:
    """It is published, and goes into a command."""
    if not re.fullmatch(r"(https://[\w.-]+(:\d+)?|file://)/[\w.~/-]+(@[\w./-]+)?", repository):
        raise SareError(
            "The repository must be an https:// address with no login, and at most an @tag after it."
        )


def execute(chapter: Path, executed: Path, parameters: dict[str, Any]) -> NotebookNode:
    """Run a chapter with these parameters. The file `executed` holds this machine's paths."""
    import jupytext
    import nbformat
    import papermill

    from sare_utils.book.kernel import COLLECT_SELDOM, OwnKernel

    try:
        source = jupytext.read(chapter)
    except ValueError as error:
        raise SareError(f"{chapter} is not a notebook: {error}") from error
    source.metadata["kernelspec"] = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(source, executed)
    logging.getLogger("papermill").setLevel(logging.ERROR)  # it warns of each that a chapter does not declare
    try:
        return papermill.execute_notebook(
            executed,
            executed,
            parameters,
            progress_bar=False,
            request_save_on_cell_execute=False,
            kernel_manager_class=OwnKernel,
            extra_arguments=[
                "--IPKernelApp.log_level=CRITICAL",
                f"--IPKernelApp.code_to_run={COLLECT_SELDOM}",
            ],
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == SareError.__name__:
            raise SareError(f"{chapter.name}: {error.evalue}") from error
        traceback = without_colour("\n".join(error.traceback))
        raise SareError(f"{chapter.name} failed in this cell:\n\n{error.source}\n\n{traceback}") from error


def make_portable(notebook: NotebookNode, parameters: dict[str, Any], repository: str | None) -> None:
    """Ready an executed `notebook` for a reader, with `parameters` that hold no path of this machine."""
    import nbformat

    del notebook.metadata["papermill"]
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.tags:  # which papermill replaces, if the reader uses it
            lines = (f"{name} = {value!r}" for name, value in parameters.items())
            cell.source = "\n".join([_AS_ON_THE_PAGE, *lines])
    if repository:
        install = _INSTALL.format(repository=repository)
        notebook.cells.insert(0, nbformat.v4.new_code_cell(install, metadata={"tags": ["remove-cell"]}))


def without_colour(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)
