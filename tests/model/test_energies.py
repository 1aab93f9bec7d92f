"""Many steps at once equal the oracle's one at a time, whatever their lengths and outliers."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sare_utils as sare
from sare_utils.model import energies, hardware
from tests.support import oracle

WIDTH, DEPTH = 12, 4
TRACE = pd.DataFrame([{"prompt": "Solve: ", "response": "Step 1: Identify the number.\nStep 2: It is 5."}])


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(5, 3 * WIDTH), min_size=1, max_size=5),
    seed=st.integers(0, 1000),
    numbers=st.sampled_from([1, 3000, 10**7]),
)
def test_any_batch_of_steps_equals_the_oracle(sizes, seed, numbers):
    """Steps longer than the model is wide take the other form of CKA."""
    rng = np.random.default_rng(seed)
    states = (rng.normal(size=(sum(sizes), DEPTH + 2, WIDTH)).cumsum(1) + 3).astype(np.float32)
    steps = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    for tokens in steps[::2]:
        states[rng.choice(tokens), 2] *= 80
    limits = hardware.batch_limits(torch.device("cpu"))._replace(state_numbers=numbers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "batch_limits", lambda _: limits)
        found = energies.measure_steps(torch.from_numpy(states), steps, {})
    for number, (tokens, step) in enumerate(zip(steps, found, strict=True)):
        layers = states[tokens][:, [1, 2, 3, 5]].swapaxes(0, 1).astype(float)
        wanted = oracle.outlier_measures(layers) | {"energy": oracle.energy(layers)}
        assert {name: step.columns[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)
        assert (wanted["energy_trimmed"] != wanted["energy"]) == (number % 2 == 0)
        np.testing.assert_allclose(step.token_shares, oracle.token_shares(layers), rtol=1e-4)


def test_a_function_that_changes_its_states_changes_no_other_column(lm):
    expected = sare.measure(lm, TRACE, energies={"size": lambda H: H.norm()}).steps
    found = sare.measure(lm, TRACE, energies={"zero": lambda H: H.zero_().sum(), "size": torch.norm}).steps
    assert found[["energy", "size"]].equals(expected[["energy", "size"]])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"energy": torch.norm}, "cannot name an energy"),
        ({"mine": 3}, "must be a function"),
        (torch.norm, "must map names to functions"),
        ({"mine": lambda H: H.mean(0)}, r"mine must give one number.*shape \(4, \d+, 64\)"),
    ],
)
def test_a_bad_energy_is_named(lm, given, message):
    with pytest.raises(sare.SareError, match=message):
        sare.measure(lm, TRACE, energies=given)
