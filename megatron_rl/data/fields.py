"""Finds a row's fields, whatever the case of their names, and inside cells that hold JSON as text."""

import ast
import io
import math
import struct
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from typing import Any

from megatron_rl.data.files import Row
from rollout.textfile import JSON


class FieldError(Exception):
    """Names a field and what is wrong with it. The caller adds the row's place."""


class Fields:
    def __init__(self, row: Row) -> None:
        self.row = row
        self._by_plain_name = _plain_keys(row)

    def find(self, names: Sequence[str]) -> tuple[str, Any]:
        """The first of these dotted fields that has a value."""
        for name in names:
            value = self.row.get(name, self._by_plain_name.get(name.lower()))
            if value is None and "." in name:
                first, *steps = name.lower().split(".")
                value = self._by_plain_name.get(first)
                for step in steps:
                    value = _plain_keys(inner).get(step) if isinstance(inner := decoded(value), dict) else None
            if value is not None and not (isinstance(value, float) and math.isnan(value)):
                return name, value
        return "", None

    def has(self, name: str) -> bool:
        return name in self._by_plain_name

    def text(self, *names: str) -> str:
        return as_text(self.find(names)[1])

    def __str__(self) -> str:
        return ", ".join(self.row) or "no fields"


def _plain_keys(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower().replace(" ", "_"): value for key, value in row.items()}


def decoded(value: Any) -> Any:
    """A list or an object that was stored as text: as JSON, or as pandas writes it to CSV. Anything else, unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return JSON.decode(value)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError, tokenize.TokenError):
            if isinstance(literal := ast.literal_eval(_with_commas(value.strip())), list | dict):
                return literal
    return value


def _with_commas(text: str) -> str:
    """numpy prints ['a' 'b'], which Python would read as ['ab']."""
    tokens = [token.string for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.string.strip()]
    return tokens[0] + "".join(" ,"[a[-1] in "'\"}" and b[0] in "'\"{"] + b for a, b in pairwise(tokens))


def as_text(value: Any) -> str:
    """18, 18.0 and "18" are one answer. What is neither text nor a number gives nothing."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, int | float | Decimal) and (number := _exact(value)).is_finite():
        digits = format(number, "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return ""


def _exact(number: int | float | Decimal) -> Decimal:
    """Without the noise in a float's last digits. A column of 32-bit floats has it from the eighth."""
    if not isinstance(number, float) or number.is_integer() or not abs(number) < 1e15:
        return Decimal(str(number) if isinstance(number, float) else number)
    was_short = len(repr(number)) > 15 and struct.unpack("f", struct.pack("f", number))[0] == number
    return Decimal(f"{number:.{7 if was_short else 15}g}")
