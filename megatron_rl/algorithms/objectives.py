"""Per-token loss terms. Callers multiply by each token's weight and sum."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.config.algorithm import Method

type ResponseMean = Callable[[Tensor], Tensor]
"""Gives each token the mean over its whole response, without a gradient."""

_MAX_LOG_RATIO = 20.0


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def clipped_policy_loss(
    log_ratio: Tensor, advantages: Tensor, method: Method, response_mean: ResponseMean
) -> tuple[Tensor, Tensor]:
    """The negative of PPO's clipped surrogate, and the tokens whose gradient the clip removed."""
    if method.objective == "gspo":  # The response's ratio in value. Its gradient reaches each token separately.
        log_ratio = log_ratio - log_ratio.detach() + response_mean(log_ratio)
    ratio = bounded(log_ratio).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - method.clip_low, 1 + method.clip_high) * advantages
    return -torch.where(clipped < plain, clipped, plain), clipped < plain


def k3_divergence(sampler_logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(sampler || other): r - 1 - log r, for r = other / sampler."""
    log_ratio = bounded(other_logprobs - sampler_logprobs)
    return log_ratio.expm1() - log_ratio
