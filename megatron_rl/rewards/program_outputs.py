"""Compares what a program printed or returned with what its tests expect. This happens outside the sandbox."""

import json
import math
import re
from typing import Any

_DECIMAL = re.compile(r"[-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]\d+)")
_TOLERANCE = 1e-6
_LEETCODE_DECIMALS = 5


def has_decimals(output: str) -> bool:
    return bool(re.search(r"(?<!\S)[-+]?\d*+\.\d++(?!\S)", output))


def same_output(output: str, expected: str, is_inexact: bool) -> bool:
    """`is_inexact` says that the problem's answers are real numbers, of which some may be written as integers."""
    words = output.split()
    wanted = expected.split()
    return len(words) == len(wanted) and all(_same_word(*pair, is_inexact) for pair in zip(words, wanted, strict=True))


def first_wrong_result(results: list[Any], expected: list[Any], returns_nodes: bool) -> int:
    """The index of the first result that differs, or the number of results if none does."""
    # APPS and TACO wrap each result of some problems in a list. That holds for all of a problem's tests or for none.
    return max(_count_same(each, expected, returns_nodes) for each in (results, [[result] for result in results]))


def _same_word(word: str, expected: str, is_inexact: bool) -> bool:
    if word == expected:
        return True
    if not _DECIMAL.fullmatch(expected):
        return is_inexact and bool(_DECIMAL.fullmatch(word)) and word.rstrip("0") == f"{expected}."
    try:
        # Any two numbers of 400 digits are equal as floats.
        return math.isfinite(float(expected)) and _close(float(word), float(expected))
    except ValueError:
        return False


def _close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _count_same(results: list[Any], expected: list[Any], returns_nodes: bool) -> int:
    pairs = enumerate(zip(results, expected, strict=False))
    return next((index for index, pair in pairs if not _same_value(*pair, returns_nodes)), len(results))


def _same_value(value: Any, expected: Any, returns_nodes: bool) -> bool:
    """`value` came through JSON. `expected` may have been a Python literal, with tuples, sets and integer keys."""
    if isinstance(expected, set):
        return isinstance(value, list) and len(value) == len(expected) and all(_has(value, each) for each in expected)
    if isinstance(expected, list | tuple) and isinstance(value, list):
        pairs = zip(value, expected, strict=False)
        return len(value) == len(expected) and all(_same_value(*pair, returns_nodes) for pair in pairs)
    if isinstance(expected, dict) and isinstance(value, dict):
        wanted = {key if isinstance(key, str) else json.dumps(key): each for key, each in expected.items()}
        return value.keys() == wanted.keys() and all(_same_value(value[k], wanted[k], returns_nodes) for k in value)
    if isinstance(expected, float) and isinstance(value, int | float):
        return _same_float(value, expected)
    if returns_nodes and value is None:  # An empty tree or list.
        return expected in (None, [])
    return bool(value == expected)


def _has(values: list[Any], expected: Any) -> bool:
    return any(_same_value(value, expected, False) for value in values)


def _same_float(value: float, expected: float) -> bool:
    if isinstance(value, int) and abs(value) > 1e308:
        return False
    if math.isnan(expected):
        return math.isnan(value)
    return _close(value, expected) or (expected != 0 and round(value, _LEETCODE_DECIMALS) == expected)
