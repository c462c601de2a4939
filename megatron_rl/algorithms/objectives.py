"""Per-token loss terms. Callers multiply by each token's weight and sum."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.config.algorithm import Method

type ResponseMean = Callable[[Tensor], Tensor]
"""Gives each token the mean over its whole response, without a gradient."""

_MAX_LOG_RATIO = 20.0
_MAX_K2_LOG_RATIO = 10.0


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def only_gradient(values: Tensor) -> Tensor:
    """Zero in value."""
    return values - values.detach()


def clipped_policy_loss(
    log_ratio: Tensor, advantages: Tensor, method: Method, response_mean: ResponseMean
) -> tuple[Tensor, Tensor]:
    """The negative of PPO's clipped surrogate, and the tokens whose gradient a clip removed."""
    if method.objective == "gspo":  # The response's ratio in value. Its gradient reaches each token separately.
        log_ratio = only_gradient(log_ratio) + response_mean(log_ratio)
    ratio = bounded(log_ratio).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(1 - method.clip_low, 1 + method.clip_high) * advantages
    is_clipped = clipped < plain
    if method.dual_clip:
        is_capped = (advantages < 0) & (ratio > method.dual_clip)
        clipped = torch.where(is_capped, method.dual_clip * advantages, clipped)
        is_clipped = is_clipped | is_capped
    return -torch.where(is_clipped, clipped, plain), is_clipped


def cispo_loss(logprobs: Tensor, log_ratio: Tensor, advantages: Tensor, method: Method) -> tuple[Tensor, Tensor]:
    """The clip bounds a token's weight, and leaves it its gradient."""
    ratio = bounded(log_ratio.detach()).exp()
    weights = ratio.clamp(1 - method.clip_low, 1 + method.clip_high)
    return -weights * advantages * logprobs, weights != ratio


def opmd_loss(log_ratio: Tensor, advantages: Tensor, tau: float, lengths: Tensor, mean: ResponseMean) -> Tensor:
    """(A - tau * the response's log-ratio) squared, as the mean of these terms over the response."""
    residual = advantages - tau * lengths * mean(log_ratio)
    return residual.square() - 2 * tau * residual * lengths * only_gradient(log_ratio)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """And the tokens whose gradient the clip removed."""
    plain = (values - returns).square()
    near = plain if clip is None else (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.where(near > plain, near, plain) / 2, near > plain


def divergence(estimator: str, logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    if estimator == "k3":
        return k3_divergence(logprobs, reference_logprobs)
    gap = logprobs - reference_logprobs
    return gap if estimator == "k1" else gap.clamp(-_MAX_K2_LOG_RATIO, _MAX_K2_LOG_RATIO).square() / 2


def k3_divergence(sampler_logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(sampler || other): r - 1 - log r, for r = other / sampler."""
    log_ratio = bounded(other_logprobs - sampler_logprobs)
    return log_ratio.expm1() - log_ratio
