"""Whether two written answers are the same."""

import logging
import math
import re
import signal
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any

_PLAIN = re.compile(
    r"(?P<sign>[-+]?)(?:(?P<whole>\d{1,99}) (?=\d+/))?"
    r"(?P<digits>\d{1,3}(?:[, ]\d{3})+(?:\.\d+)?|\d+\.?\d*|\.\d+)(?:/(?P<divisor>0*[1-9]\d*))?"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}]) ?10\^)[{(]?(?P<power>[-+]?\d{1,3})[})]?)?"
    r"(?: (?P<scale>thousand|million|billion|trillion))?"
)
_SCALES = {None: 0, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_DECORATION = re.compile(r"\\?\$|\\[!,] ?|\\left|\\right|\\displaystyle")
_UNIT = re.compile(r"(?<=[\d}])[\s~]*(?:\\ )?\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?-?\d\}?)?$")
_IN_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_TINY = 0.01
_LONGEST = 4000
_CPU_SECONDS = 5


class _TooSlow(BaseException):
    """Not an Exception, which math-verify would swallow."""


def same_answer(reference: str, answer: str) -> bool:
    numbers = [plain_number(reference), plain_number(answer)]
    # Exact, where math-verify would round small decimals to the same six places.
    if None not in numbers and ("/" in reference) == ("/" in answer):
        return numbers[0] == numbers[1]
    words = [_as_words(reference), _as_words(answer)]
    if words[0] == words[1]:
        return bool(words[0])
    # math-verify drops a number's base, and reads a word as a product of letters.
    in_base = [_IN_BASE.fullmatch(each) for each in words]
    if all(in_base) or all(each.isalpha() and len(each) > 2 for each in words):
        return False
    return len(answer) < _LONGEST and _in_time(lambda: _equivalent(reference, answer), False)


def answer_key(answer: str) -> str:
    """Equal for most ways to write one answer, so that votes can be counted without comparing pairs."""

    def canonical() -> str:
        value = value_of(answer)
        if value is not None:
            return f"{value:.12g}" if value % 1 else f"{value:.0f}"
        parsed = _parse(answer) if len(answer) < _LONGEST and not _as_words(answer).isalpha() else []
        return str(parsed[0]) if parsed else _as_words(answer)

    number = plain_number(answer)
    return str(number) if number is not None and number.denominator == 1 else _in_time(canonical, _as_words(answer))


def plain_number(text: str) -> Fraction | None:
    bare = _DECORATION.sub("", _TEXT.sub(lambda word: word[1] if "illion" in word[1] else word[0], text))
    found = _PLAIN.fullmatch(bare.replace("{,}", ",").strip()) if len(text) < _LONGEST else None
    if not found:
        return None
    value = int(found["whole"] or 0) + Fraction(re.sub("[, ]", "", found["digits"])) / int(found["divisor"] or 1)
    power = int(found["power"] or 0) + _SCALES[found["scale"]]
    return value * Fraction(10) ** power * (-1 if found["sign"] == "-" else 1)


def value_of(text: str) -> float | None:
    """Of a number or a constant formula, without its unit."""

    def evaluate() -> float | None:
        number = plain_number(text)
        number = plain_number(_UNIT.sub("", text.strip())) if number is None else number
        try:
            value = float(_parse(text)[0] if number is None else number)
        except (TypeError, ValueError, IndexError, OverflowError):
            return None
        return value if math.isfinite(value) else None

    return _in_time(evaluate, None) if len(text) < _LONGEST else None


def _equivalent(reference: str, answer: str) -> bool:
    from math_verify import verify

    expected, given = _parse(reference), _parse(answer)
    return bool(verify(expected, given, timeout_seconds=None)) and not _tiny_and_different(expected[0], given[0])


def _tiny_and_different(*expressions: Any) -> bool:
    try:
        first, second = map(float, expressions)
    except (TypeError, ValueError, OverflowError):
        return False
    return max(abs(first), abs(second)) < _TINY and not math.isclose(first, second, rel_tol=1e-3)


def _as_words(text: str) -> str:
    bare = re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", _DECORATION.sub("", _TEXT.sub(r"\1", text)))
    bare = _IN_BASE.sub(r"\1_\2", bare).rstrip(".")
    return bare.lower() if bare.isalpha() and len(bare) > 2 else bare


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    if (number := plain_number(latex)) is not None and "." not in latex:
        latex = f"\\frac{{{number.numerator}}}{{{number.denominator}}}" if number.denominator > 1 else str(number)
    elif re.fullmatch(r"[-\d. ]+", latex):  # math-verify would add up "3 4".
        latex = re.sub(r"(?<=\d) +(?=\d)", ",", latex)
    config = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(f"\\boxed{{{latex}}}", config, extraction_mode="first_match", parsing_timeout=None)


def _in_time[T](work: Callable[[], T], otherwise: T) -> T:
    """A tower of powers is a wrong answer. Processor time decides, so that a busy machine changes no grade."""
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
        return otherwise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
