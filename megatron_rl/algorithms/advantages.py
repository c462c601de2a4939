"""Advantages: one for each response, or one for each of its sampled tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.utils import plugins
from megatron_rl.utils.errors import TrainingError
from rollout.types import Floats, Sample

_STD_EPS = 1e-6
_VARIANCE_EPS = 1e-8

type Values = NDArray[np.float64]
type PerToken = Sequence[Floats | Values]


def centred(rewards: ArrayLike, groups: ArrayLike) -> tuple[Values, Values, Values]:
    """Each reward less its group's mean, the group's sample std, and its size."""
    values = np.asarray(rewards, np.float64)
    _, first, member_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    # Measured from a member, ties are exact zeros. A mean of equal floats can be off by a rounding error.
    shifted = values - values[first][member_of]
    gaps = shifted - (np.bincount(member_of, shifted) / sizes)[member_of]
    std = np.sqrt(np.bincount(member_of, gaps**2) / np.maximum(sizes - 1, 1))
    return gaps, std[member_of], sizes[member_of].astype(np.float64)


def group_advantages(rewards: ArrayLike, groups: ArrayLike) -> Values:
    """(reward - group mean) / (group sample std + 1e-6). Groups of one, and those with a std below 1e-6, get 0."""
    gaps, std, _ = centred(rewards, groups)
    return np.where(std < _STD_EPS, 0.0, gaps / (std + _STD_EPS))


def to_go(rewards: Floats | Values, discount: float) -> Values:
    """Each position's discounted sum of what follows, itself included. Each round doubles the reach."""
    sums = rewards.astype(np.float64)
    reach = 1
    while reach < len(sums):
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    return sums


def whitened(parts: Sequence[Any], lengths: Sequence[int]) -> list[Any]:
    """Standardised over all tokens. A part is an array, or one number for all its tokens."""
    # As above, so that equal values give exact zeros.
    origin = np.ravel(parts[0])[0]
    count = sum(lengths)
    pairs = [(part - origin, length) for part, length in zip(parts, lengths, strict=True)]
    mean = sum(np.mean(part) * length for part, length in pairs) / count
    variance = sum(np.mean((part - mean) ** 2) * length for part, length in pairs) / max(count - 1, 1)
    return [(part - mean) / np.sqrt(variance + _VARIANCE_EPS) for part, _ in pairs]


def token_rewards(sample: Sample, penalty: Floats | None) -> Values:
    """What is not tied to a token comes at the last one."""
    rewards = np.zeros(sample.size) if sample.token_rewards is None else sample.token_rewards.astype(np.float64)
    rewards[-1] += sample.reward - rewards.sum()
    return rewards if penalty is None else rewards - penalty


def estimate(
    samples: Sequence[Sample], algorithm: AlgorithmConfig, penalties: PerToken | None, values: PerToken | None
) -> tuple[list[Any], list[Values] | None]:
    """Advantages, and the critic's targets if it gave `values`. `penalties` come off each token's reward."""
    kind = algorithm.method().advantage
    lengths = [sample.size for sample in samples]
    gamma = algorithm.gamma
    costs: Sequence[Any] = [None] * len(samples) if penalties is None else penalties
    pairs = list(zip(samples, costs, strict=True))
    totals = np.array([sample.reward - (0 if cost is None else float(cost.sum())) for sample, cost in pairs])
    groups = np.array([sample.group for sample in samples])
    gaps, _, sizes = centred(totals, groups)
    match kind:
        case "grpo":
            return group_advantages(totals, groups).tolist(), None
        case "centred":
            return gaps.tolist(), None
        case "rloo":
            return (gaps * sizes / np.maximum(sizes - 1, 1)).tolist(), None
        case "reinforce_baseline":
            return whitened(gaps.tolist(), lengths), None
        case "reinforce":
            return whitened([to_go(token_rewards(*pair), gamma) for pair in pairs], lengths), None
        case "gae":
            assert values is not None
            errors = (
                token_rewards(*pair) + gamma * np.append(v[1:], 0) - v for pair, v in zip(pairs, values, strict=True)
            )
            advantages = [to_go(each, gamma * algorithm.gae_lambda) for each in errors]
            return whitened(advantages, lengths), [a + v for a, v in zip(advantages, values, strict=True)]
    given = plugins.call(kind, totals, groups, token_rewards=lambda: [token_rewards(*pair) for pair in pairs])
    return _checked(given, lengths, kind), None


def _checked(given: Any, lengths: Sequence[int], name: str) -> list[Any]:
    try:
        arrays = [np.asarray(each, np.float64) for each in given]
        if all(np.isfinite(a).all() and a.shape in ((), (n,)) for a, n in zip(arrays, lengths, strict=True)):
            return [each if each.ndim else float(each) for each in arrays]
    except (TypeError, ValueError):
        pass
    raise TrainingError(f"{name} should return, for each response, a finite number or one for each of its tokens")
