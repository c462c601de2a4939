"""How a router chooses experts and their gates, and its two auxiliary losses. Trainer and engine share these."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe.architecture import Experts

_TINY = 1e-20


def choose_experts(logits: Tensor, experts: Experts, bias: Tensor | None = None) -> Tensor:
    """Turn `[tokens, experts]` logits into `[tokens, top_k]` indices."""
    preference = _scores(logits.detach(), experts)
    if bias is not None:
        preference = preference + bias
    if experts.top_groups < experts.groups:
        preference = _within_best_groups(preference, experts)
    return preference.topk(experts.top_k, dim=-1).indices


def gates_of(chosen: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """The gates of the chosen experts. They come from these logits even in a replay, so the router still learns."""
    gates = _scores(logits, experts).gather(-1, chosen)
    if experts.normalize:
        gates = gates / (gates.sum(-1, keepdim=True) + _TINY)
    return gates * experts.gate_scale


def log_scores_of(chosen: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """The log of each chosen expert's score, without gradients."""
    return _scores(logits.detach(), experts).gather(-1, chosen).add_(_TINY).log_()


def router_entropy(logits: Tensor, experts: Experts) -> Tensor:
    scores = _scores(logits, experts)
    return torch.special.entr(scores / (scores.sum(-1, keepdim=True) + _TINY)).sum(-1)


def route_dtype(experts: Experts) -> np.dtype[Any]:
    """The smallest integer type that holds every expert's number."""
    return np.min_scalar_type(experts.count - 1)


def are_valid_routes(routes: NDArray[np.integer], experts: Experts) -> bool:
    """Whether each route names `top_k` different experts that exist."""
    ordered = np.sort(routes, -1)
    return bool(ordered.min() >= 0 and ordered.max() < experts.count and (ordered[..., 1:] > ordered[..., :-1]).all())


def balance_terms(logits: Tensor, experts: Experts, load: Tensor) -> Tensor:
    """Each token's term of the balance loss: its router probabilities times each expert's mean selection count."""
    scores = _scores(logits, experts)
    return (scores * load).sum(-1) / (scores.sum(-1) + _TINY)


def z_terms(logits: Tensor) -> Tensor:
    """Each token's term of the z-loss."""
    return logits.float().logsumexp(-1).square()


def _scores(logits: Tensor, experts: Experts) -> Tensor:
    return logits.float().softmax(-1) if experts.score == "softmax" else logits.float().sigmoid()


def _within_best_groups(preference: Tensor, experts: Experts) -> Tensor:
    # Megatron's own router scores a group by its best top_k / top_groups experts, which the models do not.
    grouped = preference.unflatten(-1, (experts.groups, -1))
    best = grouped.topk(experts.scored_in_group, dim=-1).values.sum(-1).topk(experts.top_groups, dim=-1).indices
    dropped = torch.ones(grouped.shape[:-1], dtype=torch.bool, device=grouped.device).scatter(-1, best, False)
    return grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
