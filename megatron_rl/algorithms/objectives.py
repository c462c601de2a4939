"""Per-token loss terms. Callers multiply by each token's weight and sum."""

import torch
from torch import Tensor

_CLIP = 0.2
_MAX_LOG_RATIO = 20.0


def clipped_policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """The negative of PPO's clipped surrogate."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)


def k3_divergence(sampler_logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(sampler || other): r - 1 - log r, for r = other / sampler."""
    log_ratio = (other_logprobs - sampler_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
