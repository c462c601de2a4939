"""Decides which tokens train and how much each counts, before anything is packed or split over ranks."""

from collections.abc import Sequence

import numpy as np

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.algorithms.budget import lengths_within_budget
from megatron_rl.batching.packs import Example
from megatron_rl.config.schema import AlgorithmConfig
from rollout.types import Sample


def weigh(samples: Sequence[Sample], algorithm: AlgorithmConfig) -> list[Example]:
    """The examples of one update. Advantages come from whole groups, before the budget leaves any response out."""
    advantages = group_advantages([sample.reward for sample in samples], [sample.group for sample in samples])
    lengths = lengths_within_budget([len(sample.response_ids) for sample in samples], algorithm.token_budget)
    kept = np.flatnonzero(lengths).tolist()
    if algorithm.name == "c3po":
        assert algorithm.token_budget is not None
        weights = np.full(len(kept), 1 / algorithm.token_budget)
    else:
        weights = 1 / (len(kept) * lengths[kept])
    return [
        Example(samples[index], int(lengths[index]), float(advantages[index]), float(weight))
        for index, weight in zip(kept, weights, strict=True)
    ]
