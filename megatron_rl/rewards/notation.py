"""Rewrites the many ways of writing one answer into a few: Unicode as ASCII and LaTeX, and words as digits."""

# ruff: noqa: RUF001 - the characters of other scripts are meant.

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache

type Rewrites = list[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Patterns and their replacements, which apply in order."""

SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
"""The power of ten that each word stands for."""
_BELOW_TEN = "one|two|three|four|five|six|seven|eight|nine"
_BELOW_TWENTY = f"zero|{_BELOW_TEN}|ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_ORDINALS = "third|fourth|fifth|sixth|seventh|eighth|ninth|tenth"
_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY.split("|"))}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split("|"), 2)}
_DENOMINATORS = {word: value for value, word in enumerate(_ORDINALS.split("|"), 3)}
_DENOMINATORS |= {"half": 2, "halve": 2, "quarter": 4}
NUMBER_WORDS = {*_VALUES, *SCALES}

_BELOW_100 = rf"(?:(?:{_TENS})(?:[ -](?:{_BELOW_TEN}))?|{_BELOW_TWENTY})\b"
_BELOW_1000 = rf"{_BELOW_100}(?: hundred(?: (?:and )?{_BELOW_100})?)?"
_SPELLED = re.compile(
    rf"\b(?P<whole>{_BELOW_1000}(?: (?:thousand|[mb]illion)(?: (?:and )?{_BELOW_1000})?){{0,3}})"
    rf"(?:[ -](?P<part>{'|'.join(_DENOMINATORS)})s?\b)?",
    re.IGNORECASE | re.ASCII,
)
_SIGNS = {"−": "-", "–": "-", "。": ". ", "，": ", ", "、": ", ", "【": "[", "】": "]", "\u200b": "", "º": "°"}


def _ascii(text: str) -> str:
    return "".join(map(_plain_character, text))


@lru_cache(maxsize=4096)
def _plain_character(character: str) -> str:
    """Normalizing a whole text at once would take quadratic time on a run of accents."""
    if character.isdecimal():
        return str(int(character))
    plain = _SIGNS.get(character, unicodedata.normalize("NFKC", character))
    numerator, slash, denominator = plain.partition("\N{FRACTION SLASH}")
    if slash:
        return f"\\frac{{{numerator}}}{{{denominator}}}" if denominator else f"{numerator}/"
    return _SIGNS.get(plain, plain)


_CHARACTERS: Rewrites = [
    ("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda power: f"^{{{_ascii(power[0])}}}"),
    ("[₀-₉]+", lambda index: f"_{{{_ascii(index[0])}}}"),
    (r"[^\x00-\x7f]+", lambda run: _ascii(run[0])),
    ("π(?=[A-Za-z])", r"\\pi "),
    ("π", r"\\pi"),
    (r"√(\d+(?:\.\d+)?|[A-Za-z])", r"\\sqrt{\1}"),
    (r"√(?=\()", "sqrt"),
    (r"√(?=\{)", r"\\sqrt"),
    (r"(?<![A-Za-z])([AaPp])\. ?([Mm])\b(?:\.(u))?", r"\1\2\3"),
    (
        r"(?<=[!-~]) ?(?:或者?|还是|または|또는) ?(?=[!-~])| (?:oder|ou|oppure|или) |(?<=[\dA-Z$]) o (?=[\dA-Z$])",
        " or ",
    ),
    (r"(?<=[!-~]) ?[和与] ?(?=[!-~])| (?:und|et|и) ", " and "),
]
_LENGTH = r"(?:[a-z]{0,5}met|inch|feet|foot|yard|mile|unit|[cmk]?m\b)"
_OPERATIONS: Rewrites = [
    (r"(?i)(?:(?<![\w-])(?<!\d )(?:negative|minus) |负)(\$|\\\()?(?=[\d\\])", r"\1-"),
    (r"(?<![\d.])(\d{1,9}(?:\.\d{1,9})?(?: degrees?)?) below zero", r"-\1"),
    (r"(?i)\b(?:the )?square root of (\d+)", r"\\sqrt{\1}"),
    (rf"(?<=\d) ({_ORDINALS})s\b", lambda part: f"/{_DENOMINATORS[part[1]]}"),
    (r"(?<=\d) and (?:a half|1/2)\b", " 1/2"),
    (r"(?<=\d) point (?=\d)", "."),
    (rf"(?<=\d) squared\b(?! {_LENGTH})", "^2"),
    (rf"(?<=\d) cubed\b(?! {_LENGTH})", "^3"),
    (r"(?<=\d)x(?= (?:[a-z]{3,20}er|more|less|as|increase)\b)", " times"),
    (r"(?<=:\d\d) in the (?:(morning)|afternoon|evening)", lambda time: " am" if time[1] else " pm"),
    (r"(?<=\d)(?: times | ?)pi\b", r"\\pi"),
    (r"(?<=\d) divided by (?=\d)", "/"),
    (r"(?<= is )- (?=\d)", "-"),
]


def rewritten(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text


def plain_text(text: str) -> str:
    """Replaces Unicode's signs, digits and spaces with ASCII and LaTeX, and other languages' "or" with English."""
    return rewritten(text, _CHARACTERS)


def with_signs(text: str) -> str:
    """Replaces the words that change a number beside them, so that "negative 3" becomes -3."""
    return rewritten(text, _OPERATIONS)


def with_digits(text: str) -> str:
    """Replaces English number words, so that "minus two thirds" becomes -2/3."""
    return with_signs(_SPELLED.sub(_digits, text))


def _digits(spelled: re.Match[str]) -> str:
    total = 0
    group = 0
    for word in re.findall("[a-z]+", spelled["whole"].lower()):
        if word == "hundred":
            group *= 100
        elif word in SCALES:
            total += group * 10 ** SCALES[word]
            group = 0
        else:
            group += _VALUES.get(word, 0)
    return str(Fraction(total + group, _DENOMINATORS.get((spelled["part"] or "").lower(), 1)))
