"""Constant weights on each token's policy term, for the ways its sampler differs from the policy being trained."""

import math

import torch
from torch import Tensor

from megatron_rl.algorithms.objectives import ResponseMean, bounded
from megatron_rl.config.algorithm import Method


def mismatch_weights(log_rho: Tensor, method: Method, response_mean: ResponseMean) -> Tensor:
    """rho is the trainer's probability before the step's updates, over the engine's."""
    rho = bounded(log_rho).exp()
    low = method.correction_low
    high = method.correction_high
    match method.correction:
        case "none":
            return torch.ones_like(rho)
        case "importance" | "tis":
            return rho.clamp(low, high)
        case "icepop" | "sequence_mask":
            judged = rho if method.correction == "icepop" else response_mean(log_rho).exp()
            return rho * ((low <= judged) & (judged <= high))


def off_policy_mask(log_lag: Tensor, advantages: Tensor, limit: float, response_mean: ResponseMean) -> Tensor:
    """Leaves out bad responses that the policy has already moved away from. `log_lag` is log(engine / policy)."""
    return (advantages >= 0) | (response_mean(log_lag) <= limit)


def log_shift_weights(shift: Tensor, floor: float) -> Tensor:
    """RSPO. `shift` is how far the log-scores of each token's old experts have moved."""
    return (-shift).clamp(min=math.log(floor))
