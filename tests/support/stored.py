"""What the tests of stored runs share."""

import json

import numpy as np
import pytest

from sare_utils.cli import arguments

QUICK = {"max_new_tokens": 24, "retries": 0, "prompt": "Solve: {question}", "dtype": "float32", "n": 6}


def flags(settings):
    return [str(word) for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]


def command(*words):
    return arguments.main([str(word) for word in words])


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def forbid(monkeypatch, target):
    monkeypatch.setattr(target, lambda *_, **__: pytest.fail(f"{target} was called"))


def assert_same(run, other):
    assert run.traces["response"].tolist() == other.traces["response"].tolist()
    assert run.steps[["id", "step"]].equals(other.steps[["id", "step"]])
    np.testing.assert_allclose(run.steps["energy"], other.steps["energy"], rtol=1e-4)
    assert sorted(run.pooled["id"]) == sorted(other.pooled["id"])
