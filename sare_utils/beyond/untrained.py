"""A model's architecture with fresh random weights, of which only one block is in memory at a time."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sare_utils.model import hardware
from sare_utils.model.engine.jobs import Transcript
from sare_utils.model.engine.stock import padded_batches
from sare_utils.model.language_model import LanguageModel, find_blocks

_BATCH_TOKENS = 8192  # every batch draws all the weights again, so batches are large


def untrained_states(
    lm: LanguageModel, transcripts: Sequence[Transcript]
) -> Iterator[tuple[Transcript, Tensor]]:
    """Each response's (tokens, L + 2, d) hidden states. Those before the final norm repeat those after it."""
    decoder = untrained_decoder(lm)
    for batch in padded_batches(transcripts, min(_BATCH_TOKENS, lm.batchable_length), None):
        rows = [each.prompt + each.response + [0] * (batch[-1].length - each.length) for each in batch]
        ids = torch.tensor(rows, device=lm.device)
        layers = decoder(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
        for row, transcript in enumerate(batch):
            response = slice(len(transcript.prompt), transcript.length)
            yield transcript, torch.stack([layer[row, response] for layer in (*layers, layers[-1])], dim=1)


def untrained_decoder(lm: LanguageModel) -> Any:
    """Built from the configuration alone, and initialised as transformers would before training.

    A block's weights are drawn just before it runs, from a seed of its own, and freed just after.
    """
    trained = lm.model.get_decoder()
    with torch.device("meta"):
        decoder = type(trained)(copy.deepcopy(trained.config)).eval().requires_grad_(False)
    blocks = list(find_blocks(decoder, lm.n_layers))

    def draw_block(block: nn.Module, inputs: Any) -> None:
        _draw(decoder, list(block.modules()), 1 + blocks.index(block), lm)

    def free_block(block: nn.Module, inputs: Any, output: Any) -> None:
        block.to_empty(device="meta").float()

    for block in blocks:
        block.register_forward_pre_hook(draw_block)
        block.register_forward_hook(free_block)
    in_blocks = {module for block in blocks for module in block.modules()}
    _draw(decoder, [module for module in decoder.modules() if module not in in_blocks], 0, lm)
    return decoder


def _draw(decoder: Any, modules: list[nn.Module], seed: int, lm: LanguageModel) -> None:
    """On the CPU and in float32, so that every device and precision gets the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for module in reversed(modules):  # children first, since a parent may draw their weights again
            decoder._init_weights(module.to_empty(device="cpu", recurse=False))
    dtype = hardware.product_dtype(lm.dtype, lm.device)
    for module in modules:
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(weight.to(lm.device, dtype), requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False):  # RoPE's frequencies must not be rounded
            setattr(module, name, buffer.to(lm.device))
