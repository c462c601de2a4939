"""Per-token loss terms. The caller multiplies each by its token's loss weight, and sums them."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.config.presets import Method

type ResponseMean = Callable[[Tensor], Tensor]
"""Replaces each token's value with the mean over its whole response. No gradient flows through it."""

_MAX_LOG_RATIO = 20.0
_MAX_K2_LOG_RATIO = 10.0


def clamp_log_ratio(log_ratio: Tensor) -> Tensor:
    """Clamps a log-ratio, so that its exponential cannot overflow."""
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def only_gradient(values: Tensor) -> Tensor:
    """Zeros that have the gradient of `values`."""
    return values - values.detach()


def clipped_policy_loss(
    log_ratio: Tensor, advantages: Tensor, method: Method, response_mean: ResponseMean
) -> tuple[Tensor, Tensor]:
    """Returns the negative of PPO's clipped surrogate, and a mask of the tokens that clipping left with no gradient."""
    if method.objective == "gspo":
        # Each token takes the value of its response's ratio, and keeps its own gradient.
        log_ratio = only_gradient(log_ratio) + response_mean(log_ratio)
    ratio = clamp_log_ratio(log_ratio).exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - method.clip_low, 1 + method.clip_high) * advantages
    is_clipped = clipped < unclipped
    if method.dual_clip:
        is_capped = (advantages < 0) & (ratio > method.dual_clip)
        clipped = torch.where(is_capped, method.dual_clip * advantages, clipped)
        is_clipped = is_clipped | is_capped
    return -torch.where(is_clipped, clipped, unclipped), is_clipped


def cispo_loss(logprobs: Tensor, log_ratio: Tensor, advantages: Tensor, method: Method) -> tuple[Tensor, Tensor]:
    """Returns CISPO's loss, and a mask of the clipped tokens that have an advantage.

    Clipping bounds a token's weight and keeps its gradient.
    """
    ratio = clamp_log_ratio(log_ratio.detach()).exp()
    weights = ratio.clamp(1 - method.clip_low, 1 + method.clip_high)
    return -weights * advantages * logprobs, (weights != ratio) & (advantages != 0)


def opmd_loss(log_ratio: Tensor, advantages: Tensor, tau: float, lengths: Tensor, mean: ResponseMean) -> Tensor:
    """Per-token terms whose mean over a response is (advantage - tau * the response's log-ratio) squared."""
    residual = advantages - tau * lengths * mean(log_ratio)
    return residual.square() - 2 * tau * residual * lengths * only_gradient(log_ratio)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """Returns PPO's clipped value loss, and a mask of the tokens that clipping left with no gradient."""
    unclipped = (values - returns).square()
    clipped = unclipped if clip is None else (values.clamp(old_values - clip, old_values + clip) - returns).square()
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped) / 2, is_clipped


def divergence(estimator: str, logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """A per-token estimate of KL(policy || reference), by the estimator k1, k2 or k3."""
    if estimator == "k3":
        return k3_divergence(logprobs, reference_logprobs)
    log_ratio = logprobs - reference_logprobs
    if estimator == "k1":
        return log_ratio
    return log_ratio.clamp(-_MAX_K2_LOG_RATIO, _MAX_K2_LOG_RATIO).square() / 2


def k3_divergence(sampler_logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(sampler || other): r - 1 - log r, for r = other / sampler."""
    log_ratio = clamp_log_ratio(other_logprobs - sampler_logprobs)
    return log_ratio.expm1() - log_ratio
