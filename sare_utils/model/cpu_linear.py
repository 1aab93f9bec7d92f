"""Faster linear layers for x86 CPUs."""

from typing import Any

import torch
from torch import Tensor, nn

from sare_utils.model import hardware


class PackedLinear(nn.Module):
    """A linear layer whose weight is laid out for oneDNN once, instead of at every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.dtype = hardware.product_dtype(linear.weight.dtype, linear.weight.device)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach().to(self.dtype), 64)
        self.bias = None if linear.bias is None else linear.bias.detach().to(self.dtype, copy=True)

    def forward(self, inputs: Tensor) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise.default
        if inputs.dtype == self.dtype:
            return product(inputs, self.packed, self.bias, "none", [], "")
        return product(inputs.to(self.dtype), self.packed, self.bias, "none", [], "").to(inputs.dtype)


class WidenedLinear(nn.Module):
    """Multiplies in float32 with no second copy of its weight. It is far quicker than emulated bfloat16."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(inputs.float(), self.weight.float(), bias).to(inputs.dtype)


def replace_linear_layers(model: Any) -> None:
    """Packing copies the weights, so it is done only where the copy fits with room to spare."""
    on_x86 = model.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not on_x86 or not torch.backends.mkldnn.is_available():
        return
    dtype = hardware.product_dtype(model.dtype, model.device)
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    fits = model.num_parameters() * dtype.itemsize <= 0.7 * hardware.free_memory(model.device)
    if not fits and dtype == model.dtype:
        return
    faster = PackedLinear if fits else WidenedLinear
    parents = [module for module in model.get_decoder().modules() if _only_calls_its_layers(module)]
    for parent in parents:  # holding the layers themselves would keep every unpacked weight alive
        for name, child in parent.named_children():
            if type(child) is nn.Linear and not child._forward_hooks and not child._forward_pre_hooks:
                setattr(parent, name, faster(child))
    if type(model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(faster(model.get_output_embeddings()))


def _only_calls_its_layers(module: nn.Module) -> bool:
    """Others may read a layer's weight, as LoRA does of its own two matrices, and DoRA of the base's."""
    is_plain_lora = getattr(module, "lora_variant", None) == {}
    return is_plain_lora or type(module).__module__.startswith("transformers.")
