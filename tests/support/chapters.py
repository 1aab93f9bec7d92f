"""Ways to run a chapter, or to borrow its definitions, and a real run to try them on."""

import ast
import os
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import jupytext
import matplotlib
import nbformat

from sare_utils.beyond.rivals import is_design_run
from sare_utils.book import page
from sare_utils.locations import RECORDED, SOURCES
from sare_utils.store.run import load_run, load_runs

SCRIPTS = sorted((SOURCES / "notebooks").glob("*.py"))
CHAPTER = {script.stem[:2]: script for script in SCRIPTS}


@cache
def _real_folder():
    runs = load_runs([RECORDED])
    return next(filter(is_design_run, runs), runs[0]).path


def real_run(n=None):
    """A recorded run. Tests keep to one that a design was already chosen on, where there is one."""
    return load_run(_real_folder(), n, samples=1)


def definitions(number, **variables):
    """A chapter's functions, with none of its results computed."""
    tree = ast.parse(CHAPTER[number].read_text(encoding="utf-8"))
    tree.body = [
        line for line in tree.body if isinstance(line, ast.Import | ast.ImportFrom | ast.FunctionDef)
    ]
    exec(compile(tree, CHAPTER[number], "exec"), variables)
    return SimpleNamespace(**variables)


def run_in_process(script, monkeypatch, **parameters):
    """All that a chapter shows, as text. It needs no kernel, so it is quicker than papermill."""
    shown, variables = [], {}
    monkeypatch.setattr(page, "display", lambda output: shown.append(output.data))
    with matplotlib.rc_context():
        for cell in jupytext.read(script).cells:
            if cell.cell_type == "code":
                exec(compile(cell.source, script, "exec"), variables)
                if "parameters" in cell.metadata.get("tags", []):
                    variables |= parameters
    return "\n".join(shown)


def run_papermill(folder, source, *parameters):
    """As the manual has it: pair a script, or its text, with a notebook, and call papermill's own command."""
    text = source if isinstance(source, str) else source.read_text(encoding="utf-8")
    nbformat.write(jupytext.reads(text, "py:percent"), folder / "in.ipynb")
    command = [
        sys.executable,
        "-m",
        "papermill",
        "in.ipynb",
        "out.ipynb",
        "-k",
        "python3",
        *map(str, parameters),
    ]
    environment = os.environ | {"JUPYTER_PREFER_ENV_PATH": "1"}
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment)


def outputs(folder):
    """What the last `run_papermill` there showed, without its code."""
    cells = nbformat.read(folder / "out.ipynb", 4).cells
    shown = (output for cell in cells for output in cell.get("outputs", []))
    return "\n".join(
        each.get("text", "") + "".join(map(str, each.get("data", {}).values())) for each in shown
    )
