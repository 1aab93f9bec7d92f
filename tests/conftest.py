import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds benchmarks/ and trajectories/."""
    folder = os.environ.get("SARE_TEST_DATA")
    if not folder:
        pytest.skip("SARE_TEST_DATA does not name the real data")
    return Path(folder)
