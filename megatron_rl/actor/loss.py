"""The loss of one micro-batch: a sum over its tokens, each times the weight that the driver gave it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.algorithms.corrections import log_shift_weights, mismatch_weights, off_policy_mask
from megatron_rl.algorithms.objectives import bounded, clipped_policy_loss, k3_divergence
from megatron_rl.config import Config

_EXTREME_LOG_RATIO = math.log(2)


def policy_loss(
    logprobs: Tensor, entropy: Tensor, batch: MicroBatch, config: Config
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and sums for the metrics."""
    algorithm, method, notes = config.algorithm, config.method, batch.notes
    if notes.old_logprobs is None:  # A step's first update still has the old policy.
        notes.old_logprobs = logprobs.detach()
    old, engine, advantages = notes.old_logprobs, batch.target("engine_logprob"), batch.target("advantage")
    known = ~engine.isnan()
    engine = torch.where(known, engine, old)
    sums = _mismatch_sums(old[known], engine[known]) | {"entropy": entropy.sum(), "tokens": torch.tensor(len(old))}

    log_ratio = logprobs - old
    if config.router.shift_weighting:
        log_weights = log_shift_weights(batch.router_shift(), config.router.shift_floor)
        log_ratio, sums["shift_weight"] = log_ratio + log_weights, log_weights.exp().sum()
    terms, clipped = clipped_policy_loss(log_ratio, advantages, method, batch.response_mean)
    weights = mismatch_weights(old - engine, method, batch.response_mean)
    if (limit := algorithm.off_policy_mask) is not None:
        weights = weights * off_policy_mask(engine - logprobs, advantages, limit, batch.response_mean)
    sums |= {"clipped": clipped.sum(), "masked": (weights == 0).sum()}

    terms = weights * terms - algorithm.entropy_coef * entropy
    if notes.reference_logprobs is not None:
        divergence = k3_divergence(logprobs, notes.reference_logprobs)
        terms, sums["kl"] = terms + algorithm.kl_coef * divergence, divergence.sum()
    sums["loss"] = loss = (terms * batch.target("weight")).sum()
    return loss, {name: value.detach() for name, value in sums.items()}


def _mismatch_sums(old: Tensor, engine: Tensor) -> dict[str, Tensor]:
    gap, rho = (old - engine).abs(), bounded(old - engine).double().exp()
    return {
        "mismatch": k3_divergence(engine, old).sum(),
        "mismatch_peak": F.pad(gap, (0, 1)).max(),
        "mismatch_tokens": torch.tensor(len(gap)),
        "extreme": (gap > _EXTREME_LOG_RATIO).sum(),
        "rho": rho.sum(),
        "rho_squared": rho.square().sum(),
    }
