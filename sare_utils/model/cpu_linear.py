"""Faster linear layers for x86 CPUs."""

from typing import Any

import torch
from torch import Tensor, nn

from sare_utils.model import hardware
lazy from sare_utils.model.widened_product import blas_product, loop_product  # a GPU has no need of Numba

# Up to here our loop beats BLAS, which copies weights before it multiplies, but can use wider vectors.
LOOP_ROWS = 256 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 48
LARGE_WEIGHT = 2**22  # numbers, below which a float32 weight is as quick packed as narrowed


class PackedLinear(nn.Module):
    """A linear layer whose weight is laid out for oneDNN once, instead of at every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 64)
        self.bias = None if linear.bias is None else linear.bias.detach().clone()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self.packed, self.bias, "none", [], "")


class WidenedLinear(nn.Module):
    """Keeps its weight in bfloat16, and multiplies in float32.

    A pass over few tokens waits for the weights to come from memory, so half the bytes take half the time.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.narrow = linear.weight.detach().bfloat16().contiguous()
        self.bias = None if linear.bias is None else linear.bias.detach().float()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.detach().float().reshape(-1, inputs.shape[-1])
        product = blas_product if len(rows) > LOOP_ROWS else loop_product
        output = product(rows, self.narrow)
        if self.bias is not None:
            output += self.bias
        return output.to(inputs.dtype).view(*inputs.shape[:-1], len(self.narrow))


def replace_linear_layers(model: Any) -> None:
    """A layer that copies its weight is used only where the copies fit with room to spare."""
    on_x86 = model.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not on_x86 or not torch.backends.mkldnn.is_available():
        return
    if hardware.product_dtype(model.dtype, model.device) == model.dtype:
        if model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return
        if model.num_parameters() * model.dtype.itemsize > 0.7 * hardware.free_memory(model.device):
            return
    parents = [module for module in model.get_decoder().modules() if _only_calls_its_layers(module)]
    for parent in parents:  # holding the layers themselves would keep every unpacked weight alive
        for name, child in parent.named_children():
            if type(child) is nn.Linear and not child._forward_hooks and not child._forward_pre_hooks:
                setattr(parent, name, _faster(child))
    if type(model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(_faster(model.get_output_embeddings()))


def bytes_saved(model: Any) -> int:
    """By the weights that are kept narrower than the model's dtype."""
    narrow = [module.narrow for module in model.modules() if isinstance(module, WidenedLinear)]
    return sum(weight.numel() * model.dtype.itemsize - weight.nbytes for weight in narrow)


def _faster(linear: nn.Linear) -> nn.Module:
    weight = linear.weight.detach()
    if hardware.has_fast_bfloat16(weight.device):
        return PackedLinear(linear)
    # Most checkpoints are stored in bfloat16, so a float32 model's weights often go back to it exactly.
    can_narrow = weight.dtype == torch.bfloat16 or (
        weight.dtype == torch.float32
        and weight.numel() >= LARGE_WEIGHT
        and torch.equal(weight.bfloat16().float(), weight)
    )
    return WidenedLinear(linear) if can_narrow else PackedLinear(linear)


def _only_calls_its_layers(module: nn.Module) -> bool:
    """Others may read a layer's weight, as LoRA does of its own two matrices, and DoRA of the base's."""
    is_plain_lora = getattr(module, "lora_variant", None) == {}
    return is_plain_lora or type(module).__module__.startswith("transformers.")
