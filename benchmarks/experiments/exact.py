"""The sorting task's reward. Grader processes import this file, so it imports nothing slow."""

from typing import Any


def exact_match(response: str, row: dict[str, Any]) -> float:
    return float(response == row["answer"])
