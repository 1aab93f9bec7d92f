import json

import pytest

from sare_utils import load_traces


@pytest.fixture
def write(tmp_path):
    """Write text, bytes, or rows as JSON Lines, and return the file."""

    def write_file(content, name="a.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return write_file


@pytest.fixture
def load(write):
    return lambda content, name="a.jsonl", **options: load_traces(write(content, name), **options)
