"""Finds a row's fields, whatever the case of their names, and inside cells that hold JSON as text."""

import ast
import math
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from megatron_rl.data.files import Row
from rollout.textfile import JSON


class FieldError(Exception):
    """Names a field and what is wrong with it. The caller adds the row's place."""


class Fields:
    def __init__(self, row: Row) -> None:
        self.row, self._by_plain_name = row, _plain_keys(row)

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
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if isinstance(literal := ast.literal_eval(value.strip()), list | dict) and not _lacks_commas(value):
                return literal
    return value


def _lacks_commas(text: str) -> bool:
    """numpy prints ['a' 'b'], which Python would read as ['ab']."""
    return "' '" in text.replace("\n", "").replace('"', "'").replace("', '", "")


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
    return Decimal(str(number) if isinstance(number, float) else number)
