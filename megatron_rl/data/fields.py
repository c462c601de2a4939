"""Finds a row's fields, whatever the case of their names, and inside cells that hold JSON as text."""

import ast
import io
import math
import struct
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from json import JSONDecodeError
from typing import Any

from megatron_rl.data.files import Row
from megatron_rl.utils.errors import DataError
from rollout.limits import PastLimit, require_shallow
from rollout.textfile import JSON

_ABSENT = object()


class FieldError(Exception):
    """Names a field and what is wrong with it. The caller adds the row's place."""


class LimitError(FieldError, DataError):
    """A field is too large, or nested too deeply."""


class Fields:
    """A row whose fields are looked up without regard to case, and by dotted paths into nested values."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self._by_plain_name = _plain_keys(row)

    def find(self, names: Sequence[str]) -> tuple[str, Any]:
        """The name and value of the first of these fields that has a value, or ("", None)."""
        for name in names:
            value = self._look_up(name)
            if value is not None and value is not _ABSENT and not (isinstance(value, float) and math.isnan(value)):
                return name, value
        return "", None

    def has(self, name: str) -> bool:
        """Whether the row has this field, even if it is empty."""
        return self._look_up(name) is not _ABSENT

    def text(self, *names: str) -> str:
        return as_text(self.find(names)[1])

    def __str__(self) -> str:
        return ", ".join(self.row) or "no fields"

    def _look_up(self, name: str) -> Any:
        plain = plain_name(name)
        value = self.row.get(name, self._by_plain_name.get(plain, _ABSENT))
        if (value is None or value is _ABSENT) and "." in name:
            first, *steps = plain.split(".")
            nested = self._by_plain_name.get(first)
            for step in steps:
                inner = decoded(nested)
                nested = _plain_keys(inner).get(step, _ABSENT) if isinstance(inner, dict) else _ABSENT
            return value if nested is _ABSENT else nested
        return value


@lru_cache(maxsize=4096, typed=True)  # A row is searched for dozens of names.
def plain_name(name: object) -> str:
    """A field's name as it is compared, so that `Final Answer` is `final_answer`."""
    return str(name).strip().lower().replace(" ", "_")


def _plain_keys(row: dict[Any, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in row.items()}


def decoded(value: Any) -> Any:
    """Parses a list or an object that was stored as text, as JSON or as pandas writes it. Other values pass through."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        with suppress(JSONDecodeError):
            return JSON.decode(value)
        literal = _python_literal(value)
        require_shallow(literal)
    except PastLimit as error:
        raise LimitError(f"in a cell that holds JSON, {error}") from None
    return literal if isinstance(literal, list | dict) else value


def _python_literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError, tokenize.TokenError):
        return ast.literal_eval(_with_commas(text.strip()))
    return None


def _with_commas(text: str) -> str:
    """Adds the commas that numpy leaves out. It prints ['a' 'b'], which Python would read as ['ab']."""
    tokens = [token.string for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.string.strip()]
    return tokens[0] + "".join(("," if a[-1] in "'\"}" and b[0] in "'\"{" else " ") + b for a, b in pairwise(tokens))


def as_text(value: Any) -> str:
    """Writes a cell as text, so that 18, 18.0 and "18" are one answer. A list, an object or None gives ""."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, int | float | Decimal) and (number := _without_noise(value)).is_finite():
        digits = format(number, "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return ""


def _without_noise(number: int | float | Decimal) -> Decimal:
    """Rounds away the noise in a float's last digits. In a 32-bit float, it starts at the eighth digit."""
    if not isinstance(number, float) or number.is_integer() or not abs(number) < 1e15:
        return Decimal(str(number) if isinstance(number, float) else number)
    was_float32 = len(repr(number)) > 15 and struct.unpack("f", struct.pack("f", number))[0] == number
    return Decimal(f"{number:.{7 if was_float32 else 15}g}")
