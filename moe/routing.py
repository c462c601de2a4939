"""How a router picks and weighs experts, and its two regularisers. The trainer and the engine both call these."""

import torch
from torch import Tensor

from moe.architecture import Experts

_TINY = 1e-20


def route(logits: Tensor, experts: Experts, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Turn `[tokens, experts]` logits into expert indices and their gates, both `[tokens, top_k]`."""
    scores = _scores(logits, experts)
    preference = scores.detach() if bias is None else scores.detach() + bias
    if experts.top_groups < experts.groups:
        preference = _within_best_groups(preference, experts)
    chosen = preference.topk(experts.top_k, dim=-1).indices
    gates = scores.gather(-1, chosen)
    if experts.normalize:
        gates = gates / (gates.sum(-1, keepdim=True) + _TINY)
    return chosen, gates * experts.gate_scale


def balance_terms(logits: Tensor, experts: Experts, load: Tensor) -> Tensor:
    """Each token's share of the balance loss: its router probabilities times each expert's mean selection count."""
    scores = _scores(logits, experts)
    return (scores * load).sum(-1) / (scores.sum(-1) + _TINY)


def z_terms(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(-1).square()


def _scores(logits: Tensor, experts: Experts) -> Tensor:
    return logits.float().softmax(-1) if experts.score == "softmax" else logits.float().sigmoid()


def _within_best_groups(preference: Tensor, experts: Experts) -> Tensor:
    # A group scores its two best experts whatever top_k is. Megatron's own router uses top_k / top_groups.
    grouped = preference.unflatten(-1, (experts.groups, -1))
    best = grouped.topk(2, dim=-1).values.sum(-1).topk(experts.top_groups, dim=-1).indices
    dropped = torch.ones(grouped.shape[:-1], dtype=torch.bool, device=grouped.device).scatter(-1, best, False)
    return grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
