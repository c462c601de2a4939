"""Rewards for a response's form, whatever it answers."""

import re
from collections import Counter

from more_itertools import sliding_window

_WINDOW_WORDS = 10
_PENALIZED_REPEATS = 10


def has_once_in_order(response: str, tags: list[str]) -> bool:
    positions = [response.find(tag) for tag in tags]
    return all(response.count(tag) == 1 for tag in tags) and positions == sorted(positions)


def opening_tags(think: bool) -> list[str]:
    """The tags that a well-formed response has before its answer."""
    return ["<think>", "</think>", "<answer>"] if think else ["<answer>"]


def format_reward(response: str, think: bool) -> float:
    starts_right = not think or response.lstrip().startswith("<think>")
    return float(starts_right and has_once_in_order(response, [*opening_tags(think), "</answer>"]))


def repetition_penalty(response: str) -> float:
    """-1 if some run of ten words occurs ten times or more, and otherwise 0."""
    words = re.findall(r"[^\s_]+", response)
    windows = Counter(sliding_window(words, _WINDOW_WORDS))
    return -1.0 if max(windows.values(), default=0) >= _PENALIZED_REPEATS else 0.0


def overlong_penalty(tokens: int, limit: int, buffer: int) -> float:
    """DAPO's length penalty, which falls from 0 to -1 over the last `buffer` tokens before the limit."""
    return max(-1.0, min(0.0, (limit - buffer - tokens) / buffer))


def shaping_reason(grader: str, score: float, tokens: int) -> str:
    """Why a shaping grader gave this score, in a few words."""
    match grader:
        case "format":
            return "its tags are in order" if score else "its tags are missing, repeated or out of order"
        case "repetition":
            return "it repeats itself" if score else "it does not repeat itself"
    return f"it has {tokens} tokens"
