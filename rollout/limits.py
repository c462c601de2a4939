"""The limits on a file's rows. They lie far above real use, and keep a damaged file from using up time and memory."""

from typing import Any

MAX_ROW_CHARACTERS = 250_000_000  # A coding problem's tests may take many tens of megabytes.
MAX_NESTING = 100
MAX_DIGITS = 100_000  # The time to convert an integer grows with the square of its length.
TOO_DEEP = f"values are nested more than {MAX_NESTING} deep, which is the limit"
TOO_MANY_DIGITS = f"an integer has more than {MAX_DIGITS:,} digits, which is the limit"
NO_MEMORY = "the row does not fit in memory"


class PastLimit(ValueError):
    """Says which limit a value is past. The caller adds the value's place."""


def too_large(limit: int) -> str:
    return f"the row has more than {limit:,} characters, which is the limit"


def require_shallow(value: Any) -> None:
    """Refuses lists and mappings that are nested so deeply that code which recurses into them would fail."""
    containers = (list, dict, tuple)
    level = [value] if isinstance(value, containers) else []
    for _ in range(MAX_NESTING):
        members = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for each in members for inner in each if isinstance(inner, containers)]
        if not level:
            return
    raise PastLimit(TOO_DEEP)
