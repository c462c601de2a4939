"""The loss of one micro-batch: a sum over its tokens, each times the weight that the driver gave it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.algorithms.objectives import clipped_policy_loss, k3_divergence
from megatron_rl.config.schema import AlgorithmConfig


def policy_loss(
    logprobs: Tensor, entropy: Tensor, reference: Tensor | None, batch: MicroBatch, algorithm: AlgorithmConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and sums for the metrics."""
    # With one update per rollout, the old policy is this one: it needs no pass of its own.
    old_logprobs, engine_logprobs = logprobs.detach(), batch.target("engine_logprob")
    terms = clipped_policy_loss(logprobs, old_logprobs, batch.target("advantage")) - algorithm.entropy_coef * entropy
    known = ~engine_logprobs.isnan()
    sums = {
        "entropy": entropy.detach().sum(),
        "mismatch": torch.where(known, k3_divergence(engine_logprobs, old_logprobs), 0.0).sum(),
        "mismatch_peak": F.pad(torch.where(known, engine_logprobs - old_logprobs, 0.0).abs(), (0, 1)).max(),
        "mismatch_tokens": known.sum(),
        "tokens": torch.tensor(len(logprobs)),
    }
    if reference is not None:
        divergence = k3_divergence(logprobs, reference)
        terms = terms + algorithm.kl_coef * divergence
        sums["kl"] = divergence.detach().sum()
    loss = (terms * batch.target("weight")).sum()
    return loss, sums | {"loss": loss.detach()}
