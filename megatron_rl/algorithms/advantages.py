"""Group-relative advantages."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_STD_EPS = 1e-6


def group_advantages(rewards: ArrayLike, groups: ArrayLike) -> NDArray[np.float64]:
    """(reward - group mean) / (group sample std + 1e-6). Groups of one, and those with a std below 1e-6, get 0."""
    values = np.asarray(rewards, np.float64)
    _, first, member_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    # Measured from a member, ties are exact zeros. A mean of equal floats can be off by a rounding error.
    shifted = values - values[first][member_of]
    centred = shifted - (np.bincount(member_of, shifted) / sizes)[member_of]
    std = np.sqrt(np.bincount(member_of, centred**2) / np.maximum(sizes - 1, 1))
    return np.where(std[member_of] < _STD_EPS, 0.0, centred / (std[member_of] + _STD_EPS))
