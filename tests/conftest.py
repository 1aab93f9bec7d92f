import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds benchmarks/ and trajectories/."""
    folder = os.environ.get("SARE_TEST_DATA")
    if not folder:
        pytest.skip("SARE_TEST_DATA does not name the real data")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def lm():
    from sare_utils import load_model

    return load_model(tiny.model("llama"), tiny.tokenizer())
