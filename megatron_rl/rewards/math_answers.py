"""The math reward: 1 if a response's final answer equals a reference, else 0."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
_PLAIN_NUMBER = re.compile(rf"-?{_DIGITS}(?:[eE][-+]?\d{{1,3}})?")
# A minus after an operand subtracts; it is no sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:\\?\$)?{_DIGITS}(?:[eE][-+]?\d+\b|/\d+)?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# #### before a word at the start of a line is a heading.
_MARK = re.compile(r"(?<=\S )####|^####(?=[^A-Za-z\n]+$)|\banswer(?: is\b:?|\W{0,2}:)\**", re.IGNORECASE | re.MULTILINE)
_FORMULA = re.compile(
    r"\$+([^$\n]*[^$\s])\s*\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]|(-?\d*\\[dt]?(?:frac|sqrt)\S*\}|\d+\^(?:\{[^}]*\}|\d+))",
    re.DOTALL,
)
_WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{3,}|\bor\b")
_SENTENCE_END = re.compile(r"[.!?]\**\s")
_GUESSES = re.compile(r"\bor\b|^\W*\d+(?:, | and )\d")
_WORKING = re.compile(r"\b(?:is|get|gives|equals|makes|but)\b")
_TINY = 0.01


def math_reward(response: str, references: Sequence[str]) -> float:
    answer = final_answer(response)
    return float(answer is not None and any(_equal(reference, answer) for reference in references))


def final_answer(response: str) -> str | None:
    """The last box; else what follows the last answer mark; else the last quantity. Earlier guesses earn nothing."""
    response = response.rpartition("</think>")[2].replace("\N{MINUS SIGN}", "-")
    if "<think>" in response:
        return None
    if boxes := list(_BOX.finditer(response)):
        return _until_closing_brace(response[boxes[-1].end() :])
    mark = max([*_TAGGED.finditer(response), *_MARK.finditer(response)], key=re.Match.end, default=None)
    if mark is None:
        return _last_quantity(response)
    return _stated_answer(mark[1].strip() if mark.lastindex else response[mark.end() :])


def _until_closing_brace(text: str) -> str | None:
    depth = 1
    for token in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[: token.start()]
    return None


def _stated_answer(rest: str) -> str | None:
    """`rest` follows a mark. If it goes on to work the answer out, its end counts and not its start."""
    line = rest.strip().partition("\n")[0]
    if rest.lstrip(" *").startswith("\n") and _WORD.search(line):
        return _last_quantity(rest)
    statement = _SENTENCE_END.split(line)[0].strip(" .*")
    quantities = _quantities(statement)
    if not _WORD.search(statement) and not _FORMULA.search(statement):
        return statement.rpartition("=")[2] or _last_quantity(rest)
    if len(set(quantities)) <= 1:
        return quantities[0] if quantities else _last_quantity(rest) or statement
    if _GUESSES.search(statement):
        return None
    if "=" in statement or _WORKING.search(statement):
        return quantities[-1]
    return _last_quantity(rest) if statement[0].isalpha() else quantities[0]


def _quantities(text: str) -> list[str]:
    """Formulas and numbers, in order. A number inside a formula is no answer by itself."""
    found, start = [], 0
    for formula in _FORMULA.finditer(text):
        found += [*_NUMBER.findall(text[start : formula.start()]), formula[formula.lastindex or 0].rpartition("=")[2]]
        start = formula.end()
    return found + _NUMBER.findall(text[start:])


def _last_quantity(text: str) -> str | None:
    return next((quantity for quantity in reversed(_quantities(text)) if re.search(r"\d|\\", quantity)), None)


def _equal(reference: str, answer: str) -> bool:
    numbers = [_as_decimal(reference), _as_decimal(answer)]
    # Exact, where math-verify would round small decimals to the same six places.
    if None not in numbers:
        return numbers[0] == numbers[1]
    from math_verify import verify

    expected, given = _parse(reference), _parse(answer)
    return bool(verify(expected, given)) and not _tiny_and_different(expected[0], given[0])


def _tiny_and_different(*expressions: Any) -> bool:
    try:
        first, second = map(float, expressions)
    except (TypeError, ValueError):
        return False
    return max(abs(first), abs(second)) < _TINY and not math.isclose(first, second, rel_tol=1e-3)


def _as_decimal(text: str) -> Decimal | None:
    bare = re.sub(r"\\?\$", "", text).strip()
    return Decimal(bare.replace(",", "")) if _PLAIN_NUMBER.fullmatch(bare) else None


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig(boxed_match_priority=0)], extraction_mode="first_match")
