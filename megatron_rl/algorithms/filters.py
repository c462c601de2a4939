"""Which groups are worth training on."""

from collections.abc import Sequence
from statistics import fmean

from megatron_rl.config.algorithm import Filter
from rollout.types import Sample


def passes(group: Sequence[Sample], kind: Filter) -> bool:
    return kind == "none" or any(sample.reward != group[0].reward for sample in group)


def describe_filtered(groups: Sequence[Sequence[Sample]]) -> str:
    right = fmean(group[0].reward >= 1 for group in groups)
    return (
        f"algorithm.filter dropped {len(groups)} groups in one step: {right:.0%} all right, {1 - right:.0%} all wrong"
    )
