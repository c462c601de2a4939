"""The loss of one micro-batch: a sum over its tokens, each times the weight that the driver gave it."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.actor.transfers import to_device
from megatron_rl.algorithms.corrections import log_shift_weights, mismatch_weights, off_policy_mask
from megatron_rl.algorithms.dpo import pair_figures
from megatron_rl.algorithms.objectives import (
    cispo_loss,
    clamp_log_ratio,
    clipped_policy_loss,
    divergence,
    k3_divergence,
    only_gradient,
    opmd_loss,
)
from megatron_rl.algorithms.preference import LossGradient
from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.config.presets import Method
from megatron_rl.config.trainer import RouterConfig
from megatron_rl.utils import plugins
from megatron_rl.utils.errors import TrainingError

_EXTREME_LOG_RATIO = math.log(2)


def policy_loss(
    logprobs: Tensor,
    entropy: Tensor,
    batch: MicroBatch,
    algorithm: AlgorithmConfig,
    method: Method,
    router: RouterConfig,
    mpo: LossGradient | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and sums for the metrics. `logprobs` and `entropy` have an entry for each of the batch's targets."""
    if method.objective == "dpo":
        return _dpo_loss(logprobs, entropy, batch, algorithm)
    state = batch.state
    if state.old_logprobs is None:  # A step's first update still has the old policy.
        state.old_logprobs = logprobs.detach()
    old = state.old_logprobs
    engine = batch.target("engine_logprob")
    advantages = batch.target("advantage")
    known = ~engine.isnan()  # A target without an engine's log-prob counts as having no mismatch.
    engine = torch.where(known, engine, old)
    sums = _mismatch_sums(old, engine, known) | {"entropy": entropy.sum(), "tokens": torch.tensor(len(old))}

    # The objective's term for each token, and the off-policy corrections that scale or mask it.
    log_ratio = logprobs - old
    if router.shift_weighting:
        log_weights = log_shift_weights(batch.router_shift(), router.shift_floor)
        log_ratio = log_ratio + log_weights
        sums["shift_weight"] = log_weights.exp().sum()
    terms, clipped = _objective(logprobs, log_ratio, batch, method, algorithm.beta, mpo)
    corrections = mismatch_weights(old - engine, method, batch.response_mean)
    if (limit := algorithm.off_policy_mask) is not None:
        corrections = corrections * off_policy_mask(engine - logprobs, advantages, limit, batch.response_mean)
    by_domain = {"entropy": entropy, "loss": terms} if algorithm.name == "sft" else {"entropy": entropy}
    sums |= _domain_sums(batch, by_domain)
    sums |= {"clipped": clipped.sum(), "masked": (corrections == 0).sum()}

    # The entropy, SFT and KL terms are not corrected. The driver's weight then normalises them all.
    terms = corrections * terms - algorithm.entropy_coef * entropy
    if algorithm.sft_coef:
        terms = terms - algorithm.sft_coef * batch.target("is_right") * logprobs
    if (reference := state.reference_logprobs) is not None:
        terms = terms + algorithm.kl_coef * divergence(method.kl_estimator, logprobs, reference)
        sums["kl"] = k3_divergence(logprobs, reference).sum()
    loss = (terms * batch.target("weight")).sum()
    sums["loss"] = loss
    return loss, {name: value.detach() for name, value in sums.items()}


def _dpo_loss(
    logprobs: Tensor, entropy: Tensor, batch: MicroBatch, algorithm: AlgorithmConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """A pack holds whole pairs, so their loss needs no other pack and no earlier pass of the policy."""
    reference = batch.state.reference_logprobs
    assert reference is not None
    pairs = pair_figures(batch.example_sums(logprobs), batch.example_sums(reference), algorithm.beta)
    pair_weights = batch.example_sums(batch.target("weight"))[::2]
    preference = (pair_weights * pairs["loss"]).sum().float()
    sft = -algorithm.sft_coef * (batch.target("sft_weight") * logprobs).sum()

    share = 1 / batch.context_ranks  # Each context rank has the figures of every pair, and the driver adds them up.
    sums = {f"dpo/{name}": share * values.sum() for name, values in pairs.items()}
    sums["pairs"] = torch.tensor(share * len(pair_weights), dtype=torch.float64)
    sums |= {"loss": share * preference + sft, "entropy": entropy.sum(), "tokens": torch.tensor(len(logprobs))}
    sums |= _domain_sums(batch, {"entropy": entropy})
    return preference + sft, {name: value.detach() for name, value in sums.items()}


def _objective(
    logprobs: Tensor, log_ratio: Tensor, batch: MicroBatch, method: Method, beta: float, mpo: LossGradient | None
) -> tuple[Tensor, Tensor]:
    """Each token's term, and whether a clip acted on it."""
    advantages = batch.target("advantage")
    mean = batch.response_mean
    unclipped = torch.zeros_like(logprobs, dtype=torch.bool)
    match method.objective:
        case "ppo" | "gspo":
            return clipped_policy_loss(log_ratio, advantages, method, mean)
        case "sft":
            return -logprobs, unclipped
        case "distill":  # The teacher's term is added to every objective. This one has no other.
            return torch.zeros_like(logprobs), unclipped
        case "cispo":
            return cispo_loss(logprobs, log_ratio, advantages, method)
        case "opmd":
            return opmd_loss(log_ratio, advantages, beta, batch.response_lengths(), mean), unclipped
        case "mpo":  # An update's weights add up to 1.
            assert mpo
            [by_example] = to_device(logprobs.device, mpo.slopes.astype("float32"))
            slopes = by_example[batch.target("example").long()]
            return mpo.value + slopes / batch.target("weight") * only_gradient(logprobs), unclipped
    terms = plugins.call(
        method.objective, logprobs, (logprobs - log_ratio).detach(), advantages, response_mean=lambda: mean
    )
    if not (isinstance(terms, Tensor) and terms.shape == logprobs.shape and terms.requires_grad):
        raise TrainingError(f"{method.objective} should return a loss for each token, which depends on the log-probs")
    return terms, unclipped


def _domain_sums(batch: MicroBatch, figures: dict[str, Tensor]) -> dict[str, Tensor]:
    pack = batch.state.pack
    sums = {}
    for number in np.flatnonzero(np.bincount(pack.targets["domain"] + 1)[1:]).tolist():
        own = batch.target("domain") == number
        prefix = f"domain/{pack.domains[number]}"
        sums[f"{prefix}/tokens"] = own.sum()
        sums |= {f"{prefix}/{name}": (values.detach() * own).sum() for name, values in figures.items()}
    return sums


def _mismatch_sums(old: Tensor, engine: Tensor, known: Tensor) -> dict[str, Tensor]:
    """Sums over the `known` targets. They are masked, since to select them the host would wait for their number."""
    log_ratio = torch.where(known, old - engine, 0.0)
    gap = log_ratio.abs()
    rho = clamp_log_ratio(log_ratio).double().exp() * known
    return {
        "mismatch": torch.where(known, k3_divergence(engine, old), 0.0).sum(),
        "mismatch_peak": F.pad(gap, (0, 1)).max(),
        "mismatch_tokens": known.sum(),
        "extreme": (gap > _EXTREME_LOG_RATIO).sum(),
        "rho": rho.sum(),
        "rho_squared": rho.square().sum(),
    }
