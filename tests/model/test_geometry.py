import numpy as np
import pytest
import torch
from ckatorch import cka_base
from hypothesis import given
from hypothesis import strategies as st

from sare_utils import SareError, cka
from sare_utils.model import geometry
from sare_utils.model.confidence import token_confidence

X, Y = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[1.0], [3.0], [2.0]])


@pytest.mark.parametrize(
    "change", [lambda m: m.numpy(), lambda m: (m * 300).half(), lambda m: m + 1e4, lambda m: m * 1e10]
)
def test_cka_neither_overflows_nor_cancels(change):
    assert cka(change(X), change(Y)) == pytest.approx(0.25)
    states, sizes = torch.stack([torch.as_tensor(change(m)) for m in (X, Y)]).float(), torch.tensor([3])
    totals = geometry.moments(states[None], sizes).totals
    assert geometry.cka_from_moments(totals, sizes)[0].item() == pytest.approx(0.25)


def test_kornbliths_values():
    rng = np.random.RandomState(1337)
    x = rng.randn(100, 10)
    y = rng.randn(100, 10) + x
    assert (cka(x, y), cka(x, y, debiased=True)) == pytest.approx((0.55761, 0.51346), abs=1e-5)


@given(st.integers(0, 10**6), st.integers(4, 30), st.integers(2, 40), st.booleans())
def test_cka_matches_ckatorch_and_leaves_its_input_alone(seed, tokens, width, debiased):
    rng = np.random.default_rng(seed)
    x, y = torch.tensor(rng.normal(3, 1, (tokens, width))), torch.tensor(rng.normal(size=(tokens, 5)))
    before = x.clone()
    assert cka(x, y, debiased) == pytest.approx(cka_base(x, y, unbiased=debiased).item(), abs=1e-7)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("x", "y", "debiased", "cause"),
    [
        (X[:1], Y[:1], False, "1 token"),
        (X, Y, True, "needs 4"),
        (X * 0 + 0.1, Y, False, "constant"),
        (X, Y[:2], False, "same rows"),
    ],
)
def test_undefined_cka_is_an_error(x, y, debiased, cause):
    with pytest.raises(SareError, match=cause):
        cka(x, y, debiased)


def test_chain_of_embedding():
    scores = geometry.chain_of_embedding(torch.tensor([[1.0, 0], [1, 1], [0, 1]]))
    assert [score.item() for score in scores] == pytest.approx([0.207107, 0.707107], abs=1e-6)


def test_confidence_of_a_known_distribution():
    found = token_confidence(torch.tensor([[0.6, 0.35, 0.04, 0.01]]).log() + 7, torch.tensor([1]), top=2)
    assert found[0].tolist() == pytest.approx([np.log(0.35), -0.848740, 0.959879, 0.780324], abs=1e-5)


@pytest.mark.parametrize("vocabulary", [262_144, 50_257])
def test_confidence_over_a_large_vocabulary(vocabulary):
    logits = torch.randn(3, vocabulary, generator=torch.manual_seed(0))
    logits[0], logits[1, -1] = 0, 9
    found = token_confidence(logits, torch.zeros(3, dtype=torch.long))
    assert -found[0, 1].item() == pytest.approx(np.log(vocabulary), rel=1e-5)
    torch.testing.assert_close(found[:, 3], -logits.log_softmax(-1).topk(20).values.mean(-1))
