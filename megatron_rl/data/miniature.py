"""The tasks of ring-lite-mini: sums of digits, in three wordings, and small talk.

As in the real recipe, there are many prompts for RL and few worked responses for SFT. Workings vary in their wording,
so a model keeps some entropy until it has learnt them by heart.
"""

import random
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, islice, product

from megatron_rl.data.files import Row

_PROMPTS = {"math": ("", "+", ""), "code": ("sum([", ",", "])"), "science": ("Mass? ", "g", "g")}
_PARTS = {"": 4000, "-held-out": 200, "-worked": 120}
_WORKED_MATH = 360
_CHATS = 240
_HELD_OUT_ONE_IN = 8
_NAMES = ("Ada", "Bo", "Cy", "Dee", "Eli", "Fay", "Gus", "Hal", "Ivy", "Jo", "Kai", "Lu")


def miniature_sources() -> dict[str, Callable[[], list[Row]]]:
    sums = {f"mini-{domain}{part}": partial(_sums, domain, part) for domain in _PROMPTS for part in _PARTS}
    return sums | {"mini-chat": _chats}


def _sums(domain: str, part: str) -> list[Row]:
    """The same rows on every call. A list of digits is held out in every order and domain, or in none."""
    rng = random.Random(domain + part)
    size = _WORKED_MATH if (domain, part) == ("math", "-worked") else _PARTS[part]
    lists = islice(_digit_lists(rng, part == "-held-out"), size)
    return [sum_row(domain, digits, rng if part == "-worked" else None) for digits in lists]


def is_held_out(digits: list[int]) -> bool:
    return zlib.crc32(bytes(sorted(digits))) % _HELD_OUT_ONE_IN == 0


def sum_row(domain: str, digits: list[int], rng: random.Random | None = None) -> Row:
    """The row that asks for the sum of `digits`. Given `rng`, it also has a worked response."""
    before, between, after = _PROMPTS[domain]
    row = {"prompt": before + between.join(map(str, digits)) + after, "answer": str(sum(digits)), "domain": domain}
    if not rng:
        return row
    steps = []
    for total, digit in zip(accumulate(digits), digits[1:], strict=False):
        first, second = rng.sample([total, digit], 2)
        steps.append(f"{first}{rng.choice('+&')}{second}{rng.choice('=>~')}{total + digit}{rng.choice(',;.')}")
    # With spaces inside the answer tags, as RLPR writes the reference there.
    return row | {"response": f"<think>{''.join(steps)}</think><answer> {sum(digits)} </answer>"}


def _digit_lists(rng: random.Random, held_out: bool) -> Iterator[list[int]]:
    seen = set()
    while True:
        digits = [rng.randint(1, 9) for _ in range(rng.randint(3, 6))]
        if is_held_out(digits) == held_out and tuple(digits) not in seen:
            seen.add(tuple(digits))
            yield digits


def _chats() -> list[Row]:
    openings = list(product(("Hi", "Hello", "Hey"), _NAMES, range(10, 100)))
    return [_chat(*opening) for opening in random.Random("chat").sample(openings, _CHATS)]


def _chat(greeting: str, name: str, age: int) -> Row:
    turns = [f"{greeting}, I am {name}, {age}.", f"{greeting}, {name}!", "Who am I?", f"You are {name}."]
    roles = ["user", "assistant"] * 2
    return {"messages": [{"role": r, "content": text} for r, text in zip(roles, turns, strict=True)], "domain": "chat"}
