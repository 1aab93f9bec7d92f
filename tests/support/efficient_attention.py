"""torch's memory-efficient kernel behind the signature of `flash_attention.attend`.

It would give the fast engine to cards without flash attention, such as Colab's T4. The engine will use it
once the GPU tests have shown it right.
"""

import torch
from torch import Tensor

from sare_utils.model.engine.flash_attention import Ragged


def attend(
    query: Tensor, keys: Tensor, values: Tensor, ragged: Ragged, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """This kernel wants as many query heads as KV heads, so grouped heads are taken apart."""
    tokens, heads, size = query.shape
    groups = heads // keys.shape[1]
    grouped = query.view(tokens, -1, groups, size)
    if ragged.causal and (ragged.most_queries > 1 or window):
        parts = [_efficient(grouped[:, :, g], keys, values, ragged, scale, window) for g in range(groups)]
        outputs, log_masses = zip(*parts, strict=True)
        return torch.stack(outputs, dim=2).flatten(1, 2), torch.stack(log_masses, dim=2).flatten(1).T
    # With no mask, a group's heads can pose as further queries, and the keys are read once.
    posing = ragged._replace(
        query_starts=ragged.query_starts * groups, most_queries=ragged.most_queries * groups, causal=False
    )
    output, log_mass = _efficient(grouped.transpose(1, 2).flatten(0, 1), keys, values, posing, scale, None)
    output, log_mass = (each.unflatten(0, (tokens, groups)).transpose(1, 2) for each in (output, log_mass))
    return output.flatten(1, 2), log_mass.flatten(1).T


def _efficient(
    query: Tensor, keys: Tensor, values: Tensor, ragged: Ragged, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """Here the log-sum-exp is (tokens, heads)."""
    output, log_mass, *_ = torch.ops.aten._efficient_attention_forward(
        query[None],
        keys[None],
        values[None],
        bias=None,
        cu_seqlens_q=ragged.query_starts,
        cu_seqlens_k=ragged.key_starts,
        max_seqlen_q=ragged.most_queries,
        max_seqlen_k=ragged.most_keys,
        dropout_p=0.0,
        custom_mask_type=2 if ragged.causal else 0,  # 2 aligns the mask with the last key
        compute_log_sumexp=True,
        scale=scale,
        seqlen_k=ragged.key_counts,
        window_size=window,
    )
    tokens = torch.arange(len(query), dtype=torch.int32, device=query.device)
    sequences = torch.searchsorted(ragged.query_starts, tokens, right=True) - 1
    return output[0], log_mass[sequences, :, tokens - ragged.query_starts[sequences]]
