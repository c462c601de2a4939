"""C3PO's token budget."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_DRAW_MARGIN = 1.1


def lengths_within_budget(lengths: ArrayLike, budget: int | None) -> NDArray[np.int64]:
    """How many leading tokens of each response train: responses in order, the one that crosses the budget cut."""
    whole = np.asarray(lengths, np.int64)
    if budget is None:
        return whole
    return np.clip(budget - (np.cumsum(whole) - whole), 0, whole)


def prompts_for(tokens: int, group_size: int, mean_length: float) -> int:
    """Prompts to draw for this many tokens. The margin makes a second round of generation rare."""
    return math.ceil(_DRAW_MARGIN * tokens / (group_size * mean_length))
