"""Decides which tokens train and how much each counts, before anything is packed or split over ranks."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from megatron_rl.algorithms.advantages import PerToken, estimate
from megatron_rl.algorithms.budget import split_by_budget
from megatron_rl.batching.rank_batches import Example
from megatron_rl.config.algorithm import AlgorithmConfig
from rollout.types import Sample


def compute_advantages(
    samples: Sequence[Sample],
    algorithm: AlgorithmConfig,
    longest: int = 1,
    penalties: PerToken | None = None,
    values: PerToken | None = None,
) -> list[list[Example]]:
    """A step's mini-batches, in order. Advantages come from whole groups, before any is split or cut.

    `longest` is the limit on a response's tokens.
    """
    advantages, returns = estimate(samples, algorithm, penalties, values)
    whole = np.array([sample.size for sample in samples])
    budget = algorithm.token_budget
    if budget:
        parts = split_by_budget(whole, budget, algorithm.mini_batches)
    else:
        parts = np.array_split(whole, min(algorithm.mini_batches, len(samples)))

    def example(number: int, length: int, divisor: float) -> Example:
        critic = {"values": values[number], "returns": returns[number]} if values and returns else {}
        return Example(samples[number], length, advantages[number], 1 / divisor, **critic)

    normalizer = algorithm.method().normalizer
    numbers = count()
    mini_batches = []
    for part in parts:
        choices = {"response": len(part) * part, "token": part.sum(), "budget": budget, "fixed": len(part) * longest}
        divisors = np.broadcast_to(np.asarray(choices[normalizer]), len(part)).tolist()
        mini_batches.append([example(next(numbers), *pair) for pair in zip(part.tolist(), divisors, strict=True)])
    return mini_batches
