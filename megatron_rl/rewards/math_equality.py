"""Decides whether two written answers are the same."""

import logging
import math
import re
import signal
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

from megatron_rl.rewards.math_answers import plain_characters

_PLAIN = re.compile(
    r"(?P<sign>[-+]?)(?:(?P<whole>\d{1,99}) (?=\d+/))?"
    r"(?P<digits>\d{1,3}(?:[, ]\d{3})+(?:\.\d+)?|\d+\.?\d*|\.\d+)(?:/(?P<divisor>0*[1-9]\d*))?"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}]) ?10\^)[{(]?(?P<power>[-+]?\d{1,3})[})]?)?"
    r"(?: (?P<scale>thousand|million|billion|trillion))?"
)
_SCALES = {None: 0, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_DECORATION = re.compile(r"\\?\$|\\[!,] ?|\\left|\\right|\\displaystyle")
_GAP = r"(?:[\s~]|\\[ ,;])"
_UNIT_POWER = r"(?:\^\{?-?\d\}?|[23])?"
_IN_TEXT = r"\\(?:text|textrm|mathrm|mbox)\s*\{(?![^{}]*(?:illion|thousand|\bor\b))(?:[^{}\d]|\^-?\d)*\}"
_SYMBOL = r"\^\s*\{?\\circ\}?\s*[CF]?|\N{DEGREE SIGN}\s*[CF]?|\\Omega|\\mu(?![a-z])|[\u03a9\u2126]"
# Against a number, letters are variables. After a space they are a unit, unless they usually name a constant.
_UNIT_WORD = r"(?![a-z]+illion|thousand|(?:pi|or|and|[a-fi-kn-rt-z])\b)[A-Za-z\xb5\u03bc]+"
_FURTHER = rf"(?:(?:{_GAP}|/|\\cdot|\xb7)*(?:{_IN_TEXT}|{_SYMBOL}|(?<![A-Za-z])(?!or\b)[A-Za-z]++){_UNIT_POWER}){{0,6}}"
_UNIT = re.compile(
    rf"(?<=[\d}})])(?:{_GAP}*(?:{_IN_TEXT}|{_SYMBOL})|{_GAP}+{_UNIT_WORD}(?![A-Za-z])){_UNIT_POWER}{_FURTHER}\s*$"
)
_IN_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_TINY = 0.01
_MAX_CHARACTERS = 4000
_CPU_SECONDS = 5


class _TooSlow(BaseException):
    """Ends a comparison at the time limit. It is no Exception, which math-verify would swallow."""


def same_answer(reference: str, answer: str) -> bool:
    """Whether the answer equals the reference, as written or with both units dropped."""
    if len(answer) > _MAX_CHARACTERS:
        return reference == answer
    reference = plain_characters(reference)
    bare = without_unit(reference), without_unit(answer)
    return _same(reference, answer) or (bare != (reference, answer) and _same(*bare))


def without_unit(text: str) -> str:
    return _UNIT.sub("", text.strip())


def _same(reference: str, answer: str) -> bool:
    first = plain_number(reference)
    second = plain_number(answer)
    # Exact, where math-verify would round small decimals to the same six places. A float's last digits are noise.
    if first is not None and second is not None and ("/" in reference) == ("/" in answer):
        if any(re.search(r"\.0*[1-9]\d{13}|[1-9]\.\d{13}", each) for each in (reference, answer)):
            return abs(first - second) <= abs(first) / 10**14
        return first == second
    words = [_as_words(reference), _as_words(answer)]
    if words[0] == words[1]:
        return bool(words[0])
    # math-verify drops a number's base, and reads a word as a product of letters.
    in_base = [_IN_BASE.fullmatch(each) for each in words]
    if all(in_base) or all(each.isalpha() and len(each) > 2 for each in words):
        return False
    return _within_cpu_limit(lambda: _equivalent(reference, answer), False)


def answer_key(answer: str) -> str:
    """A canonical form of an answer, so that votes can be counted without comparing pairs."""
    answer = re.sub(r"^\s*[a-z]\s*=\s*(?=[^=A-Za-z]*$)", "", answer)
    if letter := re.fullmatch(r"\(?([A-Z])\)?", _as_words(answer)):
        return letter[1]

    def canonical() -> str:
        value = value_of(answer)
        if value is not None:
            return f"{value:.12g}" if value % 1 else f"{value:.0f}"
        parsed = _parse(answer) if len(answer) < _MAX_CHARACTERS and not _as_words(answer).isalpha() else []
        return str(parsed[0]) if parsed else _as_words(answer)

    number = plain_number(answer)
    return (
        str(number)
        if number is not None and number.denominator == 1
        else _within_cpu_limit(canonical, _as_words(answer))
    )


def plain_number(text: str) -> Fraction | None:
    """The exact value of an integer, decimal or fraction, or None if the text is anything else."""
    bare = _DECORATION.sub("", _TEXT.sub(lambda word: word[1] if "illion" in word[1] else word[0], text))
    found = _PLAIN.fullmatch(bare.replace("{,}", ",").strip()) if len(text) < _MAX_CHARACTERS else None
    if not found:
        return None
    value = int(found["whole"] or 0) + Fraction(re.sub("[, ]", "", found["digits"])) / int(found["divisor"] or 1)
    power = int(found["power"] or 0) + _SCALES[found["scale"]]
    return value * Fraction(10) ** power * (-1 if found["sign"] == "-" else 1)


def value_of(text: str) -> float | None:
    """The value of a number or a constant formula, without its unit."""

    def evaluate() -> float | None:
        number = plain_number(text)
        if number is None:
            number = plain_number(without_unit(text))
        try:
            value = float(_parse(without_unit(text))[0] if number is None else number)
        except (TypeError, ValueError, IndexError, OverflowError):
            return None
        return value if math.isfinite(value) else None

    return _within_cpu_limit(evaluate, None) if len(text) < _MAX_CHARACTERS else None


def _equivalent(reference: str, answer: str) -> bool:
    from math_verify import verify

    expected = _parse(reference)
    given = _parse(answer)
    return bool(verify(expected, given, timeout_seconds=None)) and not _tiny_and_different(expected[0], given[0])


def _tiny_and_different(*expressions: Any) -> bool:
    """Whether two small values differ, though math-verify's rounding makes them equal."""
    try:
        first, second = (each.evalf() for each in expressions)  # Floats would underflow.
        larger = max(abs(first), abs(second))
        return bool(larger < _TINY and abs(first - second) > larger / 1000)
    except (TypeError, ValueError, OverflowError, AttributeError):
        return False


def _as_words(text: str) -> str:
    """The text without LaTeX styling and spacing, for a literal comparison."""
    bare = re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", _DECORATION.sub("", _TEXT.sub(r"\1", text)))
    bare = _IN_BASE.sub(r"\1_\2", bare).rstrip(".")
    return bare.lower() if bare.isalpha() and len(bare) > 2 else bare


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    number = plain_number(latex)
    if number is not None and "." not in latex:
        latex = f"\\frac{{{number.numerator}}}{{{number.denominator}}}" if number.denominator > 1 else str(number)
    elif re.fullmatch(r"[-\d. ]+", latex):  # math-verify would add up "3 4".
        latex = re.sub(r"(?<=\d) +(?=\d)", ",", latex)
    # Its own dropping of units would take 2ab for 2.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)]
    latex = re.sub(r"(?<![\\a-z])sqrt\(([^()]*)\)", r"\\sqrt{\1}", latex)
    return parse(f"\\boxed{{{latex}}}", config, extraction_mode="first_match", parsing_timeout=None)


def _within_cpu_limit[T](work: Callable[[], T], default: T) -> T:
    """Returns `default` if the work takes too long, as a tower of powers does.

    The limit is on processor time, so that a busy machine changes no score.
    """
    import math_verify  # noqa: F401 - an import must not be cut short

    def give_up(*_: object) -> None:
        raise _TooSlow

    if signal.getitimer(signal.ITIMER_PROF)[0]:
        return work()
    signal.signal(signal.SIGPROF, give_up)
    try:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        return work()
    except (_TooSlow, MemoryError, RecursionError):
        return default
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
