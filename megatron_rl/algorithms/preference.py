"""MPO. A pair's two responses may lie on different ranks, so the driver differentiates the loss by their log-probs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from megatron_rl.batching.examples import Example

_PREFERENCE = 0.8
_QUALITY = 0.2


class Tangent(NamedTuple):
    """A loss, and its slope along each example's summed log-prob."""

    value: float
    slopes: np.ndarray


class RunningMean(NamedTuple):
    total: float = 0.0
    terms: int = 0


def pairs_of(examples: Sequence[Example]) -> list[tuple[int, int]]:
    """In each group the best with the worst, the second with the second worst, and so on, while rewards differ."""
    groups: dict[int, list[int]] = {}
    for number in sorted(range(len(examples)), key=lambda number: -examples[number].sample.reward):
        groups.setdefault(examples[number].sample.group, []).append(number)
    pairs = (pair for ranked in groups.values() for pair in zip(ranked, reversed(ranked), strict=True))
    return [(a, b) for a, b in pairs if examples[a].sample.reward > examples[b].sample.reward]


def mpo_tangent(
    examples: Sequence[Example], sums: np.ndarray, beta: float, seen: RunningMean
) -> tuple[Tangent, RunningMean]:
    """`sums` has each example's log-prob, by the policy and by the reference. `seen` is of the implicit rewards."""
    if not (pairs := pairs_of(examples)):
        return Tangent(0.0, np.zeros(len(examples))), seen
    chosen, rejected = torch.tensor(pairs).T
    logprobs = torch.tensor(sums[0], requires_grad=True)
    lengths = torch.tensor([each.length for each in examples])
    implicit = beta * (logprobs - torch.tensor(sums[1]))
    good = implicit[chosen]
    bad = implicit[rejected]
    seen = RunningMean(seen.total + (good + bad).sum().item(), seen.terms + 2 * len(pairs))
    shift = seen.total / seen.terms
    quality = F.logsigmoid(good - shift) + F.logsigmoid(shift - bad)
    loss = -(_PREFERENCE * F.logsigmoid(good - bad) + _QUALITY * quality + (logprobs / lengths)[chosen]).mean()
    return Tangent(loss.item(), torch.autograd.grad(loss, logprobs)[0].numpy()), seen
