"""Advantage estimators. Each gives one advantage for a whole response, or one for each of its sampled tokens."""

from collections.abc import Sequence
from contextlib import suppress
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
type Advantage = float | NDArray[np.floating]
"""One number for a whole response, or one for each of its sampled tokens."""


def _centre_by_group(rewards: ArrayLike, groups: ArrayLike) -> tuple[Values, Values, Values]:
    """For each response: its reward minus its group's mean, its group's sample std, and its group's size."""
    values = np.asarray(rewards, np.float64)
    _, first, group_index, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    # Subtracting one member's reward first makes ties exactly 0. The mean of equal floats can have a rounding error.
    shifted = values - values[first][group_index]
    centred = shifted - (np.bincount(group_index, shifted) / sizes)[group_index]
    std = np.sqrt(np.bincount(group_index, centred**2) / np.maximum(sizes - 1, 1))
    return centred, std[group_index], sizes[group_index].astype(np.float64)


def group_advantages(rewards: ArrayLike, groups: ArrayLike) -> Values:
    """(reward - group mean) / (group sample std + 1e-6). Groups of one, and those with a std below 1e-6, get 0."""
    centred, std, _ = _centre_by_group(rewards, groups)
    return np.where(std < _STD_EPS, 0.0, centred / (std + _STD_EPS))


def _discounted_sums(rewards: Floats | Values, discount: float) -> Values:
    """The reward-to-go: for each position, the discounted sum of the rewards from there to the end.

    Each pass doubles the number of positions that a sum covers, so it takes log(n) vectorised passes.
    """
    sums = rewards.astype(np.float64)
    reach = 1
    while reach < len(sums):
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    return sums


def _whiten(advantages: Sequence[Any], lengths: Sequence[int]) -> list[Any]:
    """Standardises advantages over all tokens. A response has an array of them, or one for all its tokens."""
    # Subtracting one of the values first makes equal values exactly 0.
    origin = np.ravel(advantages[0])[0]
    count = sum(lengths)
    shifted = [(advantage - origin, length) for advantage, length in zip(advantages, lengths, strict=True)]
    mean = sum(np.mean(advantage) * length for advantage, length in shifted) / count
    variance = sum(np.mean((advantage - mean) ** 2) * length for advantage, length in shifted) / max(count - 1, 1)
    return [(advantage - mean) / np.sqrt(variance + _VARIANCE_EPS) for advantage, _ in shifted]


def token_rewards(sample: Sample, penalty: Floats | None) -> Values:
    """A sample's reward for each token, minus `penalty`. Reward that belongs to no token goes to the last one."""
    rewards = np.zeros(sample.size) if sample.token_rewards is None else sample.token_rewards.astype(np.float64)
    rewards[-1] += sample.reward - rewards.sum()
    return rewards if penalty is None else rewards - penalty


def outcome_label(sample: Sample) -> float:
    """How right a response is, from 0 to 1: the main grader's score, clipped to that range."""
    return min(max(sample.main_reward, 0.0), 1.0)


def _leave_one_out(rewards: ArrayLike, groups: ArrayLike) -> Values:
    """Each reward minus the mean of its group's others. A group of one gets 0."""
    centred, _, sizes = _centre_by_group(rewards, groups)
    return centred * sizes / np.maximum(sizes - 1, 1)


def _process_returns(rewards: PerToken, groups: ArrayLike) -> list[Values]:
    """PRIME's reward-to-go. Each token's baseline is the mean, over its group's other responses, of their mean."""
    largest = max(np.abs(_discounted_sums(each, 1.0)).max() for each in rewards)
    scaled = [each.astype(np.float64) / (largest + _STD_EPS) for each in rewards]
    means = np.array([each.mean() for each in scaled])
    baselines = means - _leave_one_out(means, groups)
    return [_discounted_sums(each - baseline, 1.0) for each, baseline in zip(scaled, baselines, strict=True)]


def _gae(rewards: PerToken, values: PerToken, gamma: float, gae_lambda: float) -> tuple[list[Values], list[Values]]:
    """Generalised advantage estimation. Returns each response's advantages, and the critic's targets."""
    advantages = []
    returns = []
    for reward, value in zip(rewards, values, strict=True):
        td_errors = reward + gamma * np.append(value[1:].astype(np.float64), 0) - value
        advantages.append(_discounted_sums(td_errors, gamma * gae_lambda))
        returns.append(advantages[-1] + value)
    return advantages, returns


def estimate_advantages(
    samples: Sequence[Sample],
    algorithm: AlgorithmConfig,
    penalties: PerToken | None,
    values: PerToken | None,
    process_rewards: PerToken | None = None,
) -> tuple[list[Any], list[Values] | None]:
    """Returns each sample's advantages and, for GAE, the returns that the critic is trained towards.

    `penalties` are subtracted from each token's reward. `values` are the critic's estimates, which GAE needs.
    `process_rewards` are PRIME's.
    """
    estimator = algorithm.method().advantage
    lengths = [sample.size for sample in samples]
    gamma = algorithm.gamma
    per_sample: Sequence[Any] = [None] * len(samples) if penalties is None else penalties
    pairs = list(zip(samples, per_sample, strict=True))
    totals = np.array([sample.reward - (0 if penalty is None else float(penalty.sum())) for sample, penalty in pairs])
    groups = np.array([sample.group for sample in samples])
    centred, _, _ = _centre_by_group(totals, groups)

    def per_token() -> list[Values]:
        return [token_rewards(*pair) for pair in pairs]

    match estimator:
        case "grpo":
            return group_advantages(totals, groups).tolist(), None
        case "centred":
            return centred.tolist(), None
        case "rloo":
            return _leave_one_out(totals, groups).tolist(), None
        case "reinforce_baseline":
            return _whiten(centred.tolist(), lengths), None
        case "reinforce":
            return _whiten([_discounted_sums(rewards, gamma) for rewards in per_token()], lengths), None
        case "prime":
            assert process_rewards is not None
            parts = zip(_leave_one_out(totals, groups), _process_returns(process_rewards, groups), strict=True)
            return _whiten([outcome + algorithm.process_reward.coef * own for outcome, own in parts], lengths), None
        case "gae":
            assert values is not None
            advantages, returns = _gae(per_token(), values, gamma, algorithm.gae_lambda)
            return _whiten(advantages, lengths), returns
    custom = plugins.call(estimator, totals, groups, token_rewards=per_token)
    return _check_custom_advantages(custom, lengths, estimator), None


def _check_custom_advantages(advantages: Any, lengths: Sequence[int], name: str) -> list[Any]:
    """Converts what the user's estimator `name` returned, and raises if it has the wrong shape or is not finite."""
    with suppress(TypeError, ValueError):
        arrays = [np.asarray(each, np.float64) for each in advantages]
        pairs = zip(arrays, lengths, strict=True)
        if all(np.isfinite(array).all() and array.shape in ((), (length,)) for array, length in pairs):
            return [array if array.ndim else float(array) for array in arrays]
    raise TrainingError(f"{name} should return, for each response, a finite number or one for each of its tokens")
