"""Decides which tokens train and how much each counts, before anything is packed or split over ranks."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from megatron_rl.algorithms.advantages import Advantage, PerToken
from megatron_rl.algorithms.budget import split_by_budget
from megatron_rl.batching.examples import Example
from megatron_rl.config.algorithm import AlgorithmConfig
from rollout.types import Sample


def into_mini_batches(
    samples: Sequence[Sample],
    advantages: Sequence[Advantage],
    algorithm: AlgorithmConfig,
    max_new_tokens: int = 1,
    values: PerToken | None = None,
    returns: PerToken | None = None,
) -> list[list[Example]]:
    """A step's mini-batches, in order. The advantages come from whole groups, which may be split or cut here."""
    sizes = np.array([sample.size for sample in samples])
    if algorithm.token_budget:
        trained_lengths = split_by_budget(sizes, algorithm.token_budget, algorithm.mini_batches)
    else:
        trained_lengths = np.array_split(sizes, min(algorithm.mini_batches, len(samples)))

    def example(number: int, length: int, divisor: float) -> Example:
        fields = {"value": values[number], "return": returns[number]} if values and returns else {}
        return Example(samples[number], length, advantages[number], 1 / divisor, fields)

    numbers = count()
    mini_batches = []
    for lengths in trained_lengths:
        by_normalizer = {
            "response": len(lengths) * lengths,
            "token": lengths.sum(),
            "budget": algorithm.token_budget,
            "fixed": len(lengths) * max_new_tokens,
        }
        divisors = np.broadcast_to(np.asarray(by_normalizer[algorithm.method().normalizer]), len(lengths)).tolist()
        mini_batches.append([example(next(numbers), *pair) for pair in zip(lengths.tolist(), divisors, strict=True)])
    return mini_batches
