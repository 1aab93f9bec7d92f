import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Event, Thread

import pytest

from benchmarks import cpu, gpu
from sare_utils.cli import arguments
from sare_utils.inputs import hub
from sare_utils.settings import PAPER_DATASETS
from sare_utils.store.run import find_runs
from tests.support import tiny
from tests.support.chapters import CHAPTER, run_in_process

ROWS = {
    "gsm8k": lambda n: {"question": f"What is {n} + 1?", "answer": f"Add.\n#### {n + 1}"},
    "math": lambda n: {"problem": f"Halve {n}.", "solution": rf"It is $\boxed{{\frac{{{n}}}{{2}}}}$."},
    "csqa": lambda n: {
        "question": f"Pick {n}.",
        "choices": {"label": ["A", "B"], "text": ["x", "y"]},
        "answerKey": "B",
    },
    "strategyqa": lambda n: {"question": f"Is {n} odd?", "answer": n % 2 == 1},
    "hotpotqa": lambda n: {"question": f"Which city is number {n}?", "answer": "Rome"},
    "musique": lambda n: {
        "question": f"Which river is number {n}?",
        "answer": "Po",
        "answer_aliases": ["River Po"],
    },
}


@pytest.mark.slow
def test_paper_runs_its_18_cells_on_stand_ins(tmp_path, monkeypatch, capsys):
    import datasets

    from sare_utils.inputs.problems import BENCHMARKS

    folders = {
        "meta-llama/Llama-3.2-3B-Instruct": "llama",
        "microsoft/Phi-4-mini-instruct": "phi3",
        "google/gemma-3-4b-it": "gemma3",
    }
    folders = {hub_id: tmp_path / name for hub_id, name in folders.items()}
    for folder in folders.values():
        tiny.save(folder.name, folder)
    rows = {BENCHMARKS[name].hub_id: [row(n) for n in range(3)] for name, row in ROWS.items()}
    monkeypatch.setattr(hub, "local_copy", lambda name, revision=None: folders[name])
    monkeypatch.setattr(hub, "dataset_trouble", lambda _: None)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda hub_id, *_, **__: datasets.Dataset.from_list(rows[hub_id])
    )
    (tmp_path / "local.jsonl").write_text(json.dumps(ROWS["gsm8k"](7)))

    flags = [
        "--paper",
        "--dataset",
        f"gsm8k={tmp_path / 'local.jsonl'}",
        "--max-new-tokens",
        "24",
        "--retries",
        "1",
    ]
    assert arguments.main(["run", *flags, "--no-book", "--out", str(tmp_path / "out")]) == 0
    cells = [
        json.loads((run / "manifest.json").read_text())["generation"] for run in find_runs([tmp_path / "out"])
    ]
    assert sorted((c["model"], c["dataset"]) for c in cells) == sorted(
        (m, d) for m in folders for d in PAPER_DATASETS
    )
    assert "gemma-3-4b-it on GSM8K: 1 traces" in capsys.readouterr().out
    shown = {
        number: run_in_process(script, monkeypatch, stored=str(tmp_path / "out"), out=tmp_path / "out")
        for number, script in reversed(CHAPTER.items())  # the front page reads what the others found
    }
    assert "Cannot be computed" in shown["05"] and "; Phi-4-mini-instruct on GSM8K" in shown["05"]
    assert "We re-ran their method" in shown["00"] and "other models" not in shown["00"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --n 0", "n must be at least 1"),
        ("run --top-p 1.5", "top_p"),
        ("run --temperature nan", "temperature"),
        ("run --dtype int8", "dtype must be one of"),
        ("run --layers 5", "FIRST:LAST"),
        ("run --prompt hello", "{question}"),
        ("run --dataset gsm9k", "neither a file nor a dataset"),
        ("run --dataset gsm8k=missing.jsonl", "no file missing.jsonl"),
        ("run --model ./missing", "no model folder"),
        ("run --model TINY --device warp", "Device 'warp'"),
        ("run --kind words", "kind must be one of"),
        ("score missing.csv --model TINY", "no file missing.csv"),
        ("score missing.csv --model TINY --detector none.json", "none.json is not a detector"),
        ("fit . --out detector.json", "no finished run"),
        ("run --notebooks .", "holds no chapter"),
        ("run --repository https://me:secret@example.invalid/book", "no login"),
        ("run --slurm a$b=c", "looks like partition=gpu"),
        ("run --model TINY --jobs 2 --device cuda:1", "a GPU of its own"),
        ("download --dataset gsm9k", "neither a file nor a dataset"),
        ("resample . .", "not a stored run"),
        ("book .", "no finished run"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, tiny_folder, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    assert arguments.main([tiny_folder if word == "TINY" else word for word in words.split()]) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_folder_named_book_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "book").mkdir()
    (tmp_path / "book/novel.md").write_text("mine")
    assert arguments.main(["run", "--out", str(tmp_path)]) == 1
    assert "not a built book" in capsys.readouterr().err and (tmp_path / "book/novel.md").exists()


class RefusingHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if "silent" in self.path:
            return  # hang up
        gated = "gated" in self.path
        self.send_response(401 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(
    ("arguments", "way_out"),
    [
        ("--model owner/gated", "Accept its licence"),
        ("--model owner/misspelt", "Check the spelling"),
        ("--model owner/silent", "Cannot reach"),
        ("--dataset csqa", "csqa=FILE"),
    ],
)
def test_trouble_with_the_hub_comes_with_a_way_out(tmp_path, arguments, way_out):
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
        }
        command = [sys.executable, "-m", "sare_utils", "run", *arguments.split()]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 1 and way_out in result.stderr and "Traceback" not in result.stderr


def test_a_hub_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(hub, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(TimeoutError):
        hub.promptly(Event().wait)


@pytest.mark.slow
def test_the_benchmarks_run_and_write_their_tables(tiny_folder, tmp_path):
    small = ["--n", "4", "--max-new-tokens", "24", "--out", str(tmp_path)]
    cpu.main(["--model", tiny_folder, "--dataset", "builtin", *small])
    gpu.main(["--shape", "tiny", "--device", "cpu", "--stock-questions", "4", "--profile", *small])
    reports = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    assert len(reports) == 2
    for report in reports:
        assert {"literal", "best", "limit"} <= {row["pipeline"].split()[0] for row in report["rows"]}


@pytest.mark.slow
def test_what_is_downloaded_first_runs_with_no_network(tmp_path):
    small = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    command, environment = (
        [sys.executable, "-m", "sare_utils"],
        os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")},
    )
    run = [*command, "run", *small, "--n", "1", "--max-new-tokens", "4", "--retries", "0", "--no-book"]
    offline = {"env": environment | {"HF_HUB_OFFLINE": "1"}, "cwd": tmp_path}
    assert subprocess.run(run, **offline).returncode == 1
    subprocess.run([*command, "download", *small], env=environment, check=True)
    assert subprocess.run(run, **offline).returncode == 0
