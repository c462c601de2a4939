"""C3PO's token budget: every update trains on the same number of response tokens."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_DRAW_MARGIN = 1.1

type Lengths = NDArray[np.int64]


def split_by_budget(lengths: ArrayLike, budget: int, updates: int) -> list[Lengths]:
    """Deals responses out to updates in order. Returns, for each update, how many tokens it takes of each response.

    The response that crosses the budget is cut, and the rest of it is dropped. If the tokens run out, the list ends
    early.
    """
    remaining = np.asarray(lengths, np.int64)
    taken = list[Lengths]()
    while len(remaining) and len(taken) < updates:
        fitting = np.clip(budget - (np.cumsum(remaining) - remaining), 0, remaining)
        taken.append(fitting[fitting > 0])
        remaining = remaining[len(taken[-1]) :]
    return taken


def missing_tokens(lengths: ArrayLike, budget: int, updates: int) -> int:
    """How many more tokens it would take to fill the budget of every update."""
    return budget * updates - sum(int(update.sum()) for update in split_by_budget(lengths, budget, updates))


def prompts_for(tokens: int, group_size: int, mean_length: float) -> int:
    """How many prompts to draw for this many tokens. The margin makes a second round of generation rare."""
    return math.ceil(_DRAW_MARGIN * tokens / (group_size * mean_length))
