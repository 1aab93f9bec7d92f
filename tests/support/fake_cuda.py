"""Stand-ins for the two things that only a GPU has, so that the logic around them is tested on a CPU."""

import torch


def flash(query, keys, values, ragged, scale, window):
    """Variable-length flash attention as documented: a causal mask aligns with the last key."""
    query_starts, key_starts, key_counts, most_queries, most_keys, causal = ragged
    for table in (query_starts, key_starts, key_counts):
        assert table.dtype == torch.int32 and table.is_contiguous()
    assert len(query_starts) == len(key_starts) == len(key_counts) + 1
    assert (query_starts[0], query_starts[-1]) == (0, len(query))
    output, log_mass = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for sequence, count in enumerate(key_counts.tolist()):
        first, last = query_starts[sequence : sequence + 2].tolist()
        assert 0 < last - first <= most_queries and 0 < count <= most_keys
        cells = slice(int(key_starts[sequence]), int(key_starts[sequence]) + count)
        k, v = (x[cells].repeat_interleave(query.shape[1] // keys.shape[1], dim=1) for x in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query[first:last], k) * scale
        behind = torch.arange(count - (last - first), count)[:, None] - torch.arange(count)
        if causal:
            scores = scores.masked_fill((behind < 0) | (behind >= (window or count)), -torch.inf)
        output[first:last] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
        log_mass[:, first:last] = scores.logsumexp(-1)
    return output, log_mass


def record(graphs, forward):
    """Like a graph, it runs once before recording, and then always writes to the same output."""
    output = forward()
    return lambda: output.copy_(forward())
