"""Errors whose message is meant for the user. They live here because every package may import `moe`."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(Exception):
    """Something the user supplied cannot be used. Commands print the message and exit with 2."""


class ModelError(InputError):
    """A checkpoint is unreadable, incomplete or unsupported."""


class EngineError(RuntimeError):
    """An engine cannot go on: it is gone, its weights are wrong, or its output is not finite."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is spelt most like `word`."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0.0)[0]


def first_few(names: Sequence[str], limit: int = 3) -> str:
    """A list for a message, such as `a, b, c and 4 more`."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
