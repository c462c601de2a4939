"""The task of quickstart-sums: sums and positive differences of numbers from 2 to 20."""

import random
from itertools import combinations_with_replacement

from megatron_rl.data.files import Row

_OPERANDS = range(2, 21)
_TRAIN_FRACTION = 0.6


def arithmetic_rows(held_out: bool) -> list[Row]:
    """One side of a fixed split. a + b and b + a fall on the same side, so no held-out sum is trained on."""
    facts: list[list[tuple[str, int]]] = []
    for small, large in combinations_with_replacement(_OPERANDS, 2):
        facts.append(sorted({(f"{small} + {large}", small + large), (f"{large} + {small}", small + large)}))
        if small < large:
            facts.append([(f"{large} - {small}", large - small)])
    random.Random(0).shuffle(facts)
    boundary = round(_TRAIN_FRACTION * len(facts))
    chosen = facts[boundary:] if held_out else facts[:boundary]
    return [
        {"question": f"What is {expression}?", "answer": str(value)} for fact in chosen for expression, value in fact
    ]
