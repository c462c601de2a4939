"""The math reward: 1 if a response's final answer equals a reference, else 0."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
_PLAIN_NUMBER = re.compile(rf"-?{_DIGITS}")
# A minus after an operand subtracts; it is no sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:\\?\$)?{_DIGITS}(?:/\d+)?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_ANSWER_MARKS = [
    re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL),
    re.compile(r"(?<=\S\s)####(.+)|^####([^A-Za-z\n]+)$", re.MULTILINE),
    re.compile(r"\banswer(?: is\b:?|\W{0,2}:)[\s*]*(.+)", re.IGNORECASE),
]
_INLINE_MATH = re.compile(r"\$+([^$]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{3,}|\bor\b")


def math_reward(response: str, references: Sequence[str]) -> float:
    answer = final_answer(response)
    return float(answer is not None and any(_equal(reference, answer) for reference in references))


def final_answer(response: str) -> str | None:
    """The last box; else what follows the last answer mark; else the last number. Earlier guesses earn nothing."""
    response = response.rpartition("</think>")[2].replace("\N{MINUS SIGN}", "-")
    if boxes := list(_BOX.finditer(response)):
        return _until_closing_brace(response[boxes[-1].end() :])
    for mark in _ANSWER_MARKS:
        if found := list(mark.finditer(response)):
            return _stated_answer(found[-1])
    numbers = _NUMBER.findall(response)
    return numbers[-1] if numbers else None


def _until_closing_brace(text: str) -> str | None:
    depth = 1
    for token in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[: token.start()]
    return None


def _stated_answer(mark: re.Match[str]) -> str | None:
    statement = mark[mark.lastindex or 0].strip().rstrip(".*").strip()
    formulas = ["".join(groups) for groups in _INLINE_MATH.findall(statement)]
    if not formulas and not _WORD.search(statement):
        return statement.rpartition("=")[2]
    candidates = formulas or _NUMBER.findall(statement.rpartition("=")[2]) or [statement]
    hedged = len(set(candidates)) > 1 and re.search(r"\bor\b", statement)
    return None if hedged else candidates[0]


def _equal(reference: str, answer: str) -> bool:
    numbers = [_as_decimal(reference), _as_decimal(answer)]
    # Exact, where math-verify would round small decimals to the same six places.
    if None not in numbers:
        return numbers[0] == numbers[1]
    from math_verify import verify

    return bool(verify(_parse(reference), _parse(answer)))


def _as_decimal(text: str) -> Decimal | None:
    bare = re.sub(r"\\?\$", "", text).strip()
    return Decimal(bare.replace(",", "")) if _PLAIN_NUMBER.fullmatch(bare) else None


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig(boxed_match_priority=0)], extraction_mode="first_match")
