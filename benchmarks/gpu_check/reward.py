"""The reward of the checks' task. It has a file of its own so that graders start without importing torch."""

from string import ascii_lowercase, ascii_uppercase
from typing import Any

ALPHABETS = {"lower": ascii_lowercase, "UPPER": ascii_uppercase}
"""By prompt. They share no letter, so a model that ignores its prompt cannot average more than 0.5."""


def share_in_case(response: str, row: dict[str, Any]) -> float:
    """The share of the response's characters that are letters in the case that the prompt names."""
    alphabet = ALPHABETS[row["prompt"]]
    return sum(character in alphabet for character in response) / max(len(response), 1)
