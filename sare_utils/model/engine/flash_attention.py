"""Flash attention for sequences of unequal length."""

from typing import NamedTuple

import torch
from torch import Tensor


class Ragged(NamedTuple):
    """Which queries attend to which keys. The tensors are int32, with an entry for each sequence."""

    query_starts: Tensor  # and one more, for the end
    key_starts: Tensor  # likewise
    key_counts: Tensor
    most_queries: int
    most_keys: int
    causal: bool


def attend(
    query: Tensor, keys: Tensor, values: Tensor, ragged: Ragged, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """Of (tokens, heads, size) queries, and (cells, KV heads, size) keys and values.

    Gives the output, and each query's log-sum-exp, (heads, tokens). A causal mask aligns with the last key.
    This is the operator behind `varlen_attn`, which has no `seqused_k` in torch 2.11.
    """
    output, log_mass, *_ = torch.ops.aten._flash_attention_forward(
        query,
        keys,
        values,
        cum_seq_q=ragged.query_starts,
        cum_seq_k=ragged.key_starts,
        max_q=ragged.most_queries,
        max_k=ragged.most_keys,
        dropout_p=0.0,
        is_causal=ragged.causal,
        return_debug_mask=False,
        scale=scale,
        seqused_k=ragged.key_counts,
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
    )
    return output, log_mass
