"""The CPU's linear layers equal a float64 product, and narrow only the weights that lose nothing by it."""

import pytest
import torch

import sare_utils as sare
from sare_utils.model import cpu_linear, hardware, widened_product
from sare_utils.model.language_model import copy_sharing_weights
from tests.support import tiny

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="they are for x86 CPUs"
)


@pytest.mark.parametrize("rows", [(), (0,), (1,), (2,), (3,), (1, 7), (2, 14), (29,), (3, 50)])
@pytest.mark.parametrize(
    ("width", "outputs", "bias"), [(64, 32, False), (37, 11, True), (3, 1, True), (4100, 97, False)]
)
def test_a_widened_layer_equals_float64(rows, width, outputs, bias, monkeypatch):
    monkeypatch.setattr(cpu_linear, "LOOP_ROWS", 29)  # so that the last size takes BLAS
    monkeypatch.setattr(widened_product, "_BLAS_OUTPUTS", 20)  # in blocks, of which the last is short
    torch.manual_seed(0)
    linear = torch.nn.Linear(width, outputs, bias, dtype=torch.bfloat16)
    inputs = torch.randn(*rows, 2 * width)[..., ::2]
    found = cpu_linear.WidenedLinear(linear)(inputs)
    torch.testing.assert_close(found, linear.double()(inputs.double()).float(), atol=1e-5, rtol=1e-5)


def test_a_float32_weight_is_narrowed_only_if_that_is_exact(monkeypatch):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda device: False)
    monkeypatch.setattr(cpu_linear, "LARGE_WEIGHT", 1)
    model, ids = tiny.model("llama"), torch.arange(5, 25)[None]
    exact = model.model.layers[0].mlp.up_proj.weight
    exact.data = exact.data.bfloat16().float()
    lm = sare.load_model(model, tiny.tokenizer())
    narrowed = [name for name, each in lm.model.named_modules() if isinstance(each, cpu_linear.WidenedLinear)]
    assert narrowed == ["model.layers.0.mlp.up_proj"]
    assert lm.weight_bytes == 4 * model.num_parameters() - 2 * exact.numel()
    copy = copy_sharing_weights(lm.model).model.layers[0].mlp.up_proj
    assert copy.narrow.data_ptr() == lm.model.model.layers[0].mlp.up_proj.narrow.data_ptr()
    with torch.inference_mode():
        torch.testing.assert_close(lm.model(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
