"""Mixed preference optimisation (MPO).

A pair's two responses may be on different ranks. So the driver computes the loss and its gradient with respect to each
response's log-prob, and the ranks backpropagate from there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import map_reduce

from megatron_rl.batching.examples import Example

_PREFERENCE_WEIGHT = 0.8
_QUALITY_WEIGHT = 0.2


class LossGradient(NamedTuple):
    """A loss, and its derivative with respect to each example's summed log-prob."""

    value: float
    slopes: np.ndarray


class RunningMean(NamedTuple):
    total: float = 0.0
    terms: int = 0


def _preference_pairs(examples: Sequence[Example]) -> list[tuple[int, int]]:
    """Pairs each group's best response with its worst, the second with the second worst, and so on.

    Returns the indices of the chosen and the rejected example. Pairs with equal rewards are left out.
    """
    rewards = [example.sample.reward for example in examples]
    best_first = sorted(range(len(examples)), key=lambda index: -rewards[index])
    groups = map_reduce(best_first, lambda index: examples[index].sample.group)
    pairs = (pair for ranked in groups.values() for pair in zip(ranked, reversed(ranked), strict=True))
    return [(chosen, rejected) for chosen, rejected in pairs if rewards[chosen] > rewards[rejected]]


def mpo_loss(
    examples: Sequence[Example], logprob_sums: np.ndarray, beta: float, mean: RunningMean
) -> tuple[LossGradient, RunningMean]:
    """Returns MPO's loss with its derivatives, and the updated running mean of the implicit rewards.

    `logprob_sums` has two rows: each example's summed log-prob under the policy, and under the reference model.
    """
    pairs = _preference_pairs(examples)
    if not pairs:
        return LossGradient(0.0, np.zeros(len(examples))), mean
    chosen, rejected = torch.tensor(pairs).T
    logprobs = torch.tensor(logprob_sums[0], requires_grad=True)
    lengths = torch.tensor([each.length for each in examples])
    implicit = beta * (logprobs - torch.tensor(logprob_sums[1]))
    chosen_rewards = implicit[chosen]
    rejected_rewards = implicit[rejected]
    mean = RunningMean(mean.total + (chosen_rewards + rejected_rewards).sum().item(), mean.terms + 2 * len(pairs))
    shift = mean.total / mean.terms
    quality = F.logsigmoid(chosen_rewards - shift) + F.logsigmoid(shift - rejected_rewards)
    preference = F.logsigmoid(chosen_rewards - rejected_rewards)
    generation = (logprobs / lengths)[chosen]
    loss = -(_PREFERENCE_WEIGHT * preference + _QUALITY_WEIGHT * quality + generation).mean()
    return LossGradient(loss.item(), torch.autograd.grad(loss, logprobs)[0].numpy()), mean
