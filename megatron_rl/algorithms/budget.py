"""C3PO's token budget."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_DRAW_MARGIN = 1.1

type Lengths = NDArray[np.int64]


def split_by_budget(lengths: ArrayLike, budget: int, updates: int) -> list[Lengths]:
    """For each update in turn, the tokens that it trains of each of the next responses.

    The response that crosses the budget is cut, and its rest is dropped. On a shortfall the list ends early.
    """
    left = np.asarray(lengths, np.int64)
    taken = list[Lengths]()
    while len(left) and len(taken) < updates:
        within = np.clip(budget - (np.cumsum(left) - left), 0, left)
        taken.append(within[within > 0])
        left = left[len(taken[-1]) :]
    return taken


def missing_tokens(lengths: ArrayLike, budget: int, updates: int) -> int:
    return budget * updates - sum(int(update.sum()) for update in split_by_budget(lengths, budget, updates))


def prompts_for(tokens: int, group_size: int, mean_length: float) -> int:
    """Prompts to draw for this many tokens. The margin makes a second round of generation rare."""
    return math.ceil(_DRAW_MARGIN * tokens / (group_size * mean_length))
