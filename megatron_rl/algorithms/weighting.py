"""Decides which tokens train and how much each counts, before anything is packed or split over ranks."""

from collections.abc import Sequence

import numpy as np

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.algorithms.budget import split_by_budget
from megatron_rl.batching.packs import Example
from megatron_rl.config.algorithm import AlgorithmConfig
from rollout.types import Sample


def weigh(samples: Sequence[Sample], algorithm: AlgorithmConfig) -> list[list[Example]]:
    """A step's mini-batches, in order. Advantages come from whole groups, before any is split or cut."""
    advantages = group_advantages([sample.reward for sample in samples], [sample.group for sample in samples])
    whole, budget = np.array([len(sample.response_ids) for sample in samples]), algorithm.token_budget
    if budget:
        parts = split_by_budget(whole, budget, algorithm.mini_batches)
    else:
        parts = np.array_split(whole, min(algorithm.mini_batches, len(samples)))
    normalizer, upcoming = algorithm.method().normalizer, zip(samples, advantages.tolist(), strict=True)
    mini_batches = []
    for part in parts:
        divisors = {"budget": [budget] * len(part), "token": [part.sum()] * len(part), "response": len(part) * part}
        members = zip(part.tolist(), np.asarray(divisors[normalizer]).tolist(), upcoming, strict=False)
        mini_batches.append([Example(sample, n, advantage, 1 / divisor) for n, divisor, (sample, advantage) in members])
    return mini_batches
