"""The quickstart's task: the largest of three numbers. A small chat model answers it in the right form, but guesses."""

import random
import zlib
from typing import Literal

from megatron_rl.data.files import Row

type Split = Literal["train", "validation", "held-out"]

_NUMBERS = range(10, 100)
_SIZES: dict[Split, int] = {"train": 4000, "validation": 200, "held-out": 200}
# A tenth of the problems are for choosing settings, and another tenth for the final score alone.
_SPLITS = ["validation", "held-out", *8 * ["train"]]


def largest_rows(split: Split) -> list[Row]:
    """The same rows on every call. Three numbers belong to one split, in whichever order they are asked."""
    rng = random.Random(split)
    rows: dict[tuple[int, ...], Row] = {}
    while len(rows) < _SIZES[split]:
        numbers = rng.sample(_NUMBERS, 3)
        if _SPLITS[zlib.crc32(bytes(sorted(numbers))) % len(_SPLITS)] == split:
            rows[tuple(numbers)] = _row(*numbers)
    return list(rows.values())


def _row(first: int, second: int, third: int) -> Row:
    messages = [
        {"role": "user", "content": f"Which is the largest: {first}, {second} or {third}?"},
        {"role": "assistant", "content": "The largest is"},
    ]
    return {"messages": messages, "answer": str(max(first, second, third))}
