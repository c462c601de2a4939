"""Decides whether two written answers are the same, exactly or within a tolerance."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from fractions import Fraction

from megatron_rl.rewards import symbolic
from megatron_rl.rewards.notation import SCALES, Rewrites, plain_text, rewritten, with_digits
from megatron_rl.rewards.units import (
    NO_UNIT,
    PERCENT,
    Quantity,
    may_be_variables,
    read_answer,
    read_measure,
    read_reference,
)

_PLAIN = re.compile(
    r"(?P<sign>[-+]?)(?:(?P<whole>\d{1,99}) (?=\d+/))?"
    r"(?P<digits>\d{1,3}(?:[, ]\d{3})+(?:\.\d+)?|\d+(?:\.\d*)?|\.\d+)(?:/(?P<divisor>0*[1-9]\d*))?"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}]) ?10\^)[{(]?(?P<power>[-+]?\d{1,3})[})]?)?"
    rf"(?: *(?P<scale>{'|'.join(SCALES)}))?"
)
_DECORATION = re.compile(r"\\?\$|\\[!,] ?|\\left|\\right|\\displaystyle")
_IN_BASE = re.compile(r"(?<!\d)(\d++)_\{?(\d+)\}?")
_TEXT = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_TIME = re.compile(r"(?P<hour>[01]?\d|2[0-3])(?::(?P<minute>[0-5]\d))?(?P<half>[ap]m)?", re.IGNORECASE)
# An option's label before its value, as in the AMC. Before another label, it opens a list.
_LABELLED = re.compile(
    r"\\text(?:bf)?\{ ?\(([A-E])\) ?\}(?:\\[ ,;]|[ ~])*+(?![,;.]|(?:\\text\{)?[A-E]\}?$|.*(?:\([A-E]\)|\bor\b))(.+)"
)
_LIST_OR_INEQUALITY = re.compile(r"[<>]| !$|\\not|(?<!\\)[,;](?!\d{3}|\})|\b(?:or|and|lor|vee)\b|\d *\\q?quad|\\\\")
_MAX_CHARACTERS = 4000


class Comparison(StrEnum):
    """How an answer compares with its reference. The values are the reasons that a user sees."""

    EQUAL = "it equals the reference"
    CLOSE = "it is within reward.tolerance of the reference"
    UNITS_DIFFER = "the units differ"
    DIFFERENT = "it differs from the reference"
    NO_NUMBER = "the answer is not a number"
    TOO_LONG = "the answer is too long to compare"
    TOO_SLOW = "the answer takes too long to compare"

    @property
    def is_right(self) -> bool:
        return self in (Comparison.EQUAL, Comparison.CLOSE)


def _as_fraction(decimal: re.Match[str]) -> str:
    """A repeating decimal's value. The groups are its whole part, its fixed digits and its repeating ones."""
    whole, fixed, marked = decimal.groups()
    repeating = re.sub(r"\D", "", marked)
    value = Fraction(f"{whole or 0}.{fixed}0") + Fraction(int(repeating), 10 ** len(fixed) * int("9" * len(repeating)))
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


_POINT = r"(?<!\d)(\d*+)\."
_NOTATIONS: Rewrites = [
    (r"^\$\$?([^$]+)\$\$?$|^\\\((.+)\\\)$", r"\1\2"),
    (r"\\(?:mathrm|text|operatorname)\{[ ~]?([ie])\}|\{\\rm ([ie])\}", r" \1\2"),
    (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{ *(-?\d[\d.,:/]*)\}", r"\1"),
    (r"\\(?:text|textbf|mathrm|mbox)\{ *(-?\d[\d.,:/]*)( [^{}]+)\}", r"\1\\text{\2}"),
    (rf"(?:\\[ ,;])?\\(?:text|mathrm)\{{[ ~]*({'|'.join(SCALES)})(?!-) *([^{{}}]*)\}}", r" \1\\text{\2}"),
    (r"\\text\{\}|^(?:\\approx|\u2248)", ""),
    (r"(?<=\d)\{,\}(?=\d\d?(?!\d))", "."),  # A decimal comma.
    (rf"{_POINT}(\d{{0,20}})(\\(?:overline|bar) ?(?:\{{\d+\}}|\d)|\(\d+\)$)", _as_fraction),
    (rf"{_POINT}(\d{{0,20}})(\\dot\{{\d\}}(?:\d*\\dot\{{\d\}})?)", _as_fraction),
    (rf"{_POINT}(\d{{0,9}}?)(\d{{1,9}}?)\3{{2,}} ?(?:\.\.\.|\\[lc]?dots)", _as_fraction),
]


def compare(references: Sequence[str], answer: str) -> Comparison:
    """Compares an answer with each reference, any of which is right."""
    if len(answer) > _MAX_CHARACTERS:
        return Comparison.EQUAL if answer in references else Comparison.TOO_LONG
    return _best(references, lambda reference: _compare(_normalized(reference), _normalized(answer)))


def compare_numbers(references: Sequence[str], answer: str, tolerance: float) -> Comparison:
    """Compares an answer's value with each reference's, allowing an error relative to the reference."""
    numbers = [reference for reference in references if value_of(_result(reference, read_measure).value) is not None]
    if not numbers:
        raise ValueError(f"the reference {references[0]!r} is not a number")
    if len(answer) > _MAX_CHARACTERS:
        return Comparison.TOO_LONG

    def is_close(reference: str, given: str) -> bool:
        expected = value_of(reference)
        value = value_of(given)
        if expected is None or value is None:
            return False
        # A hair more, so that rounding cannot put the bound itself outside.
        return abs(value - expected) <= (tolerance + 1e-12) * abs(expected)

    def compare_one(reference: str) -> Comparison:
        expected = _result(reference, read_measure)
        given = _result(answer, read_answer if expected.unit == NO_UNIT else read_measure)
        if value_of(given.value) is None:
            return Comparison.NO_NUMBER
        comparison = _compare_quantities(expected, given, is_close)
        return Comparison.CLOSE if comparison.is_right else comparison

    return _best(numbers, compare_one)


def answer_key(answer: str) -> str:
    """A canonical form of an answer without its unit, so that votes can be counted without comparing pairs."""
    if len(answer) > _MAX_CHARACTERS:
        return answer
    answer = re.sub(r"^[a-z]\s*=\s*+(?=[^=A-Za-z]*$)", "", _without_label(_normalized(answer))[1])
    words = _as_words(answer)
    if letter := re.fullmatch(r"\(?([A-Z])\)?", words):
        return letter[1]
    if words.isalpha() or ((time := _TIME.fullmatch(words)) and time["minute"]):
        return words if may_be_variables(words.lower()) else words.lower()
    bare = read_answer(answer).value
    if (number := plain_number(bare)) is not None and number.denominator == 1:
        return str(number)
    with suppress(symbolic.TooSlow):
        if (value := value_of(bare)) is None:
            return symbolic.canonical(answer)
        return f"{value:.12g}" if value % 1 else f"{value:.0f}"
    return words


def plain_number(text: str) -> Fraction | None:
    """The exact value of an integer, decimal or fraction, or None if the text is anything else."""
    found = _PLAIN.fullmatch(_DECORATION.sub("", text).replace("{,}", ",").strip())
    if not found:
        return None
    value = int(found["whole"] or 0) + Fraction(re.sub("[, ]", "", found["digits"])) / int(found["divisor"] or 1)
    power = int(found["power"] or 0) + SCALES.get(found["scale"], 0)
    return value * Fraction(10) ** power * (-1 if found["sign"] == "-" else 1)


def value_of(text: str) -> float | None:
    """The value of a number or a constant formula. Raises `TooSlow`."""
    number = plain_number(text)
    with suppress(OverflowError):
        value = symbolic.evaluate(text) if number is None else float(number)
        if value is not None and math.isfinite(value):
            return value
    return None


def _best(references: Sequence[str], compare_one: Callable[[str], Comparison]) -> Comparison:
    """The first comparison that finds the answer right, or else the last."""
    comparison = Comparison.DIFFERENT
    try:
        for reference in references:
            if (comparison := compare_one(reference)).is_right:
                break
    except symbolic.TooSlow:
        return Comparison.TOO_SLOW
    return comparison


def _normalized(text: str) -> str:
    text = rewritten(plain_text(text).strip(), _NOTATIONS).strip()
    words = " ".join(_TEXT.sub(r"\1", text).replace("\\ ", " ").split())
    digits = with_digits(words)
    return digits if digits != words and plain_number(digits) is not None else text


def _result(text: str, read: Callable[[str], Quantity]) -> Quantity:
    """The quantity at the end of an answer or an equation. An inequality or a list of equations has none."""
    _, text = _without_label(_normalized(text))
    *working, result = re.split(r"=|\\approx|\u2248", text)
    is_single = not any(_LIST_OR_INEQUALITY.search(re.sub(r"\([^()]*\)|_\{[^{}]*\}", "", each)) for each in working)
    return read(result) if is_single else Quantity("")


def _without_label(text: str) -> tuple[str, str]:
    """The letter of an option's label, or "", and the value that follows it."""
    labelled = _LABELLED.fullmatch(text)
    return (labelled[1], labelled[2]) if labelled else ("", text)


def _compare(reference: str, answer: str) -> Comparison:
    expected_label, reference = _without_label(reference)
    given_label, answer = _without_label(answer)
    if expected_label and given_label and expected_label != given_label:
        return Comparison.DIFFERENT
    if by_parts := _compare_times(reference, answer) or _compare_mixed_units(reference, answer):
        return by_parts
    expected = read_reference(reference)
    given = read_measure(answer) if expected.unit.powers else read_answer(answer)
    comparison = _compare_quantities(expected, given, _same)
    if comparison.is_right or (expected.value, given.value) == (reference, answer):
        return comparison
    # What was taken for a unit may be variables after all, as in 2 m and m + m.
    strict = read_reference(answer)
    if NO_UNIT in (expected.unit, strict.unit) or comparison is Comparison.DIFFERENT:
        are_numbers = all(plain_number(each.value) is not None for each in (expected, strict))
        if not are_numbers and _same(reference, answer):
            return Comparison.EQUAL
    # And what was taken for variables may be a unit, as in 12V and 12 volts. But such a unit cannot be left out.
    measure = read_measure(reference)
    if measure.unit.powers and measure.unit == strict.unit and _same(measure.value, strict.value):
        return Comparison.EQUAL
    return comparison


def _compare_quantities(expected: Quantity, given: Quantity, same: Callable[[str, str], bool]) -> Comparison:
    """Either side may leave its unit out. So 25% equals both 25 and 0.25, but not 0.25%."""
    if expected.unit.clashes_with(given.unit):
        return Comparison.UNITS_DIFFER
    is_same = same(expected.value, given.value)
    if not is_same and {expected.unit, given.unit} == {PERCENT, NO_UNIT}:
        is_same = same(_as_share(expected), _as_share(given))
    return Comparison.EQUAL if is_same else Comparison.DIFFERENT


def _as_share(quantity: Quantity) -> str:
    if quantity.unit != PERCENT:
        return quantity.value
    is_decimal = re.fullmatch(r"-?[\d.]+", quantity.value)
    return f"{quantity.value}e-2" if is_decimal else f"\\frac{{{quantity.value}}}{{100}}"


def _compare_times(reference: str, answer: str) -> Comparison | None:
    """Compares times of day, or returns None for anything else. As ratios, 4:30 would equal 2:15."""
    first, second = (_TIME.fullmatch(_as_words(each)) for each in (reference, answer))
    if not (first and second and (first["half"] or second["half"] or (first["minute"] and second["minute"]))):
        return None

    def readings(time: re.Match[str]) -> set[tuple[int, int]]:
        hour = int(time["hour"])
        minute = int(time["minute"] or 0)
        if time["half"]:
            return {(hour % 12 + (12 if time["half"].lower() == "pm" else 0), minute)}
        if 1 <= hour <= 12 and (first["half"] or second["half"]):
            return {(hour % 12, minute), (hour % 12 + 12, minute)}
        return {(hour, minute)}

    return Comparison.EQUAL if readings(first) & readings(second) else Comparison.DIFFERENT


def _compare_mixed_units(reference: str, answer: str) -> Comparison | None:
    """Compares measures such as "2 hours 30 minutes", which as a product would equal "3 hours 20 minutes"."""
    expected = _parts(reference)
    given = _parts(answer)
    if not (expected or given):
        return None
    is_same = len(expected) == len(given) and all(
        any(_compare_quantities(part, each, _same).is_right for each in given) for part in expected
    )
    return Comparison.EQUAL if is_same else Comparison.DIFFERENT


def _parts(text: str) -> list[Quantity]:
    """The parts of a measure in which each number has a unit of its own, or none for anything else."""
    pieces = re.split(r"(?<![\d.])(?=\d)", re.sub(r"\band\b", "", text))
    if pieces[0] or not 3 <= len(pieces) <= 5:
        return []
    parts = [read_reference(re.sub(r"(?:\\text\{ *\}|\\?[ ,;]){1,9}$", "", piece)) for piece in pieces[1:]]
    return parts if len({part.unit for part in parts} - {NO_UNIT}) == len(parts) else []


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
    if all(re.fullmatch(r"\(?[A-Ea-e]\)?", each) for each in words):  # An option's letter may be in either case.
        return words[0].strip("()").lower() == words[1].strip("()").lower()
    if all(map(str.isalpha, words)) and words[0].lower() == words[1].lower():  # So may a word, but not a variable.
        return not may_be_variables(words[0].lower()) or (len(words[0]) > 2 and words[0].swapcase() == words[1])
    ratios = [each.rpartition("=")[2].split(":") for each in (reference, answer)]
    if max(map(len, ratios)) > 2:  # The parser would divide, and so take 1:2:3 for 1:3:2.
        return len(ratios[0]) == len(ratios[1]) and all(map(_same, *ratios))
    # math-verify drops a number's base, and reads a word as a product of letters.
    if all(map(_IN_BASE.fullmatch, words)) or all(each.isalpha() and len(each) > 2 for each in words):
        return False
    return symbolic.equivalent(_as_latex(reference, first), _as_latex(answer, second))


def _as_latex(text: str, number: Fraction | None) -> str:
    """Spells out an exact number, since the parser knows neither "3 1/2" nor "2 million"."""
    if number is None or re.fullmatch(r"-?\d*\.\d+", text):
        return text
    return f"\\frac{{{number.numerator}}}{{{number.denominator}}}" if number.denominator > 1 else str(number)


def _as_words(text: str) -> str:
    """The text without LaTeX styling and spacing, for a literal comparison."""
    bare = _DECORATION.sub("", _TEXT.sub(r"\1", text))
    bare = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(re.split(r"(?:\s|~|(?<!\\)\\ )+", bare)))
    return _IN_BASE.sub(r"\1_\2", bare).rstrip(".")
