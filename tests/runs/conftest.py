import gc

import pytest

import sare_utils as sare
from tests.support import stored


@pytest.fixture(autouse=True, scope="module")
def quick_collections(tiny_folder):
    """Releasing a model collects garbage, which would walk all the libraries' objects each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def run(tiny_folder, tmp_path):
    """`ensure_run` on the tiny model, quickly, into the test's own folder."""
    return lambda **changes: sare.ensure_run(tiny_folder, out=tmp_path, **stored.QUICK | changes)
