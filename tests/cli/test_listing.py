"""`sare runs` and `sare --version`."""

import subprocess
import sys
from importlib.metadata import version

import pytest

import sare_utils as sare
from sare_utils.runs.sharing import share
from sare_utils.store.folder import RunFolder, write_json
from tests.support.stored import QUICK, command, flags, write_rows


def test_the_version(capsys):
    with pytest.raises(SystemExit) as stop:
        command("--version")
    assert stop.value.code == 0 and capsys.readouterr().out == f"sare {version('sare-utils')}\n"


def test_runs_are_listed_with_what_tells_them_apart(lm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command("runs") == 0 and "There is no run" in capsys.readouterr().out
    plain = sare.ensure_run(lm, **QUICK)
    hot = sare.ensure_run(lm, **QUICK | {"temperature": 1, "n": 2, "samples": 2})
    write_json(hot.path / "manifest.json", hot.manifest | {"unfinished": True})
    RunFolder(hot.path / "shards/a").append({"traces": [{"id": "unmerged-0"}]})
    trace = {"question": "Why?", "response": "It is so, as it always was."}
    old, new = (sare.score(write_rows(tmp_path / "a.jsonl", [trace | {"is_correct": v}]), lm) for v in (0, 1))
    damaged = sare.ensure_run(lm, **QUICK | {"seed": 1, "n": 1})
    (damaged.path / "traces.parquet").write_text("cut")

    assert command("runs") == 0
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    said = {
        run: lines[lines.index(str(run.path.relative_to(tmp_path))) + 1] for run in (plain, hot, old, new)
    }
    assert said[plain].startswith("6 traces of builtin; temperature 0.7; last asked for 20")
    assert said[hot].startswith("5 traces of 3 problems of builtin; temperature 1.0;")
    assert said[hot].endswith("unfinished") and f"file {tmp_path / 'a.jsonl'}" in said[new]
    assert said[old].endswith(f"superseded by {new.path.name}") and "superseded" not in said[new]
    assert lines[0] == lm.name and lines[-1].startswith(f"Cannot read {damaged.path}")

    share([plain], tmp_path / "shared", sare.Analysis())
    assert command("runs", "shared") == 0 and capsys.readouterr().out.endswith("a shared copy\n")


WITHOUT_EXTRAS = """
import sys
for name in ("datasets", "papermill", "jupytext", "IPython", "math_verify", "peft"):
    sys.modules[name] = None
from sare_utils.cli.arguments import main
assert main(["runs"]) == 0 and "torch" not in sys.modules
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_run_needs_none_of_the_books_or_the_datasets_libraries(tiny_folder, tmp_path):
    asked = ["run", "--model", tiny_folder, "--no-book", *flags(QUICK)]
    assert subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, *asked], cwd=tmp_path).returncode == 0
