"""What a model's raw next-token distribution says about its confidence, in nats."""

import math

import torch
from torch import Tensor

SIGNALS = ("logprob", "neg_entropy", "self_certainty", "deepconf")
DEEPCONF_TOP = 20


def token_confidence(logits: Tensor, tokens: Tensor, top: int = DEEPCONF_TOP) -> Tensor:
    """The `SIGNALS` of each row: (rows, vocabulary) logits and (rows,) tokens give (rows, 4).

    Self-certainty is KL(uniform || p), and DeepConf is minus the mean of the top log-probabilities.
    """
    log_p = torch.log_softmax(logits.float(), dim=-1)
    chosen = log_p.gather(1, tokens[:, None])[:, 0]
    self_certainty = -log_p.mean(-1) - math.log(log_p.shape[1])
    deepconf = -_largest(log_p, min(top, log_p.shape[1])).mean(-1)
    # Below e^-80 a probability adds nothing, and denormal numbers would slow the CPU a hundredfold.
    neg_entropy = log_p.clamp_(min=-80).exp().mul_(log_p).sum(-1)
    return torch.stack([chosen, neg_entropy, self_certainty, deepconf], dim=1)


def _largest(values: Tensor, k: int, groups: int = 64) -> Tensor:
    """Each row's k largest values. They lie in the k columns of largest maximum, so search only those."""
    rows, width = values.shape
    whole = width - width % groups
    if whole < groups * k:
        return values.topk(k).values
    grid = values[:, :whole].unflatten(1, (groups, -1))
    columns = grid.amax(1).topk(k, sorted=False).indices
    candidates = grid.gather(2, columns[:, None].expand(rows, groups, k)).flatten(1)
    return torch.cat([candidates, values[:, whole:]], dim=1).topk(k, sorted=False).values
