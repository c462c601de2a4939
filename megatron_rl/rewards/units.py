"""Splits a unit off a value, and says whether two units clash. Nothing is converted.

A library of units such as Pint would know too many: it takes the products `at`, `ab` and `kT` for units.
"""

# ruff: noqa: RUF001 - the characters of other scripts are meant.

import re
from collections import Counter
from functools import cache
from typing import NamedTuple

from megatron_rl.rewards.notation import NUMBER_WORDS, Rewrites, rewritten

# Each entry has a unit's symbol and its names, and after "=" what it is made of.
_METRIC = (
    "m meter metre; g gram gramme; s second sec; A ampere amp; K kelvin; mol mole; L liter litre = dm^3; l = L; "
    "N newton = kg m/s^2; J joule = N m; W watt = J/s; Pa pascal = N/m^2; Hz hertz = /s; C coulomb = A s; "
    "V volt = W/A; ohm ohm = V/A; F farad = C/V; Wb weber = V s; T tesla = Wb/m^2; H henry henries = Wb/A; "
    "M molar = mol/L; eV electronvolt; cal calorie; B byte; bar bar; rad radian; pc parsec"
)
_OTHERS = (
    "min minute 分钟; h hr hour 小时; day 天; week wk; month; yr year 年; in inch inches; "
    "ft foot feet; yd yard; mi mile; "
    "lb pound; oz ounce; ton tonne 吨; gal gallon; qt quart; pint; cup; acre; ha hectare; atm atmosphere; dB decibel; "
    "degree deg 度; celsius; fahrenheit; percent pct; dollar usd; cent; euro eur; yuan yen 元; rupee; prime; am; "
    "mph = mi/h; kph kmh kmph = km/h; mpg = mi/gal; Wh = W h; kWh = kW h; Nm = N m; cc = cm^3; "
    "米 = m; 厘米 = cm; 毫米 = mm; 分米 = dm; 千米 公里 = km; 克 = g; 千克 公斤 = kg; 秒 = s; 升 = L; 毫升 = mL; "
    "unit st nd rd th ="
)
_PREFIXES = {"p pico": -12, "n nano": -9, "u micro": -6, "m milli": -3, "c centi": -2, "d deci": -1, " ": 0}
_PREFIXES |= {"k kilo": 3, "M mega": 6, "G giga": 9, "T tera": 12}
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yuan", "₹": "rupee"}
# People leave out what follows these: $18 may be 18 dollars a day, and 25 degrees may be 25 degrees Celsius.
_OFTEN_SHORTENED = {"dollar", "euro", "yuan", "rupee", "degree"}
_POWER_WORDS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
# These change a value, deny it, or offer another.
_NEVER_UNITS = NUMBER_WORDS | {"or", "not", "wrong", "maybe", "plus", "minus", "factorial", "half", "pi"}
_NEVER_UNITS |= {"sqrt", "sin", "cos", "tan", "cot", "csc", "log", "ln", "exp", "alpha", "beta", "theta", "omega"}

# Outside \text{}, one or two letters are variables, except for these.
_ALWAYS_SYMBOLS = re.compile(r"[cmk]m|kg|ml|ft|in|yd|lb|oz|hr|yr|Hz|Pa|eV|k[JWN]|[KMGT]B|sq|cu|st|nd|rd|th")
_SYMBOLS_AFTER_A_DECIMAL = re.compile(
    r"[mgshlLNJWVAKCFTM]|[mun][gsLAVFCJW]|[dnuNap]m|[AP]M|M[JWN]|kV|Wb|Wh|dB|mi|cc|ha"
)
_DECIMAL = re.compile(
    r"[-+\\$ ]*[\d.](?:[\d.,:]|\{,\}|\\[,!])*(?:[eE][-+]?\d+| *(?:\\times|\\cdot|[x*×]) *10\^[-+{(\d)}]+)?"
)
_GAP = r"(?:[\s~]|\\[ ,;:!]|\\q?quad)"
_UPRIGHT = r"\\(?:text(?:rm|normal|bf|it)?|mathrm|mbox|operatorname)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
_OPENS_UPRIGHT = re.compile(rf"(?:{_GAP}|[(\[/]|\\mu|\\frac\{{)*(?:{_UPRIGHT}|\{{?\\rm\b)")
_AS_WORDS: Rewrites = [
    (r"\^\{?(?:\\(?:text|mathrm)\{)?(st|nd|rd|th)\}*$", r" \1"),
    (_UPRIGHT, r" \1 "),
    (r"\{\\rm\b([^{}]*)\}|\\rm\b", r" \1 "),
    (rf"{_GAP}|\\cdot|[·⋅.]|(?<=[a-z])[-*](?=[a-z])|\{{\}}", " "),
    (r"\^ *(?:\{ *\\circ *\}|\\circ)|\\(?:text)?degree|°", " degree "),
    (r"(?i)(?:\bdeg(?:ree)?s? +(?:c|celsius|centigrade)|\bcelsius)\b", " degree celsius"),
    (r"(?i)(?:\bdeg(?:ree)?s? +(?:f|fahrenheit)|\bfahrenheit)\b", " degree fahrenheit"),
    (r"(?i)\bdegrees? +(?:k|kelvin)\b", " kelvin"),
    (r"\\?%|\bper cent\b", " percent "),
    (r"\\?([$€£¥₹])", lambda sign: f" {_CURRENCIES[sign[1]]} "),
    ("'", " prime "),
    (r"(?:\b([kMm]) *)?(?:\\Omega|Ω)", r" \1ohm"),
    (r"(?:\\mu(?![a-z])|μ) *", " u"),
    (r" *\^ *(?:\{ *(-?\d) *\}|\((-?\d)\))", r"^\1\2"),
    (r" +\^", "^"),
    (r" +squared\b", "^2"),
    (r" +cubed\b", "^3"),
    ("平方", " square "),
    ("立方", " cubic "),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r" \1/\2"),
    (r"\bper\b|每", "/"),
]
_TERM = re.compile(r"/|([^\W\d_]++)(?:\^(-?\d)|([23]))?")
_TERMS = re.compile(rf"(?:{_TERM.pattern}|[ ()\[\]])++")
_REMARK = re.compile(r" (?:an?|each|every|of|for|to|in|at|on) +(?=[A-Za-z]{2})| each *$")
_END_OF_VALUE = re.compile(r"(?:[\d})]|\\pi(?![a-z])|illion|thousand|hundred|[万亿])(?!\d)")
_MAX_CHARACTERS = 120


class Unit(NamedTuple):
    """A unit in a form that does not depend on its spelling."""

    powers: frozenset[tuple[str, int]] = frozenset()
    """The power of each base unit. A metric prefix is a power of "10"."""
    words: frozenset[str] = frozenset()
    """The words that are no known unit, such as "apple" or "north"."""

    def clashes_with(self, other: "Unit") -> bool:
        """Whether the units differ. No unit clashes with a missing one."""
        if NO_UNIT in (self, other):
            return False
        fewer, more = sorted([self.powers, other.powers], key=len)
        is_shortened = len(fewer) == 1 and fewer <= more and dict(fewer).keys() <= _OFTEN_SHORTENED
        words_agree = self.words <= other.words or other.words <= self.words
        return not (words_agree and (fewer == more or is_shortened))


NO_UNIT = Unit()
PERCENT = Unit(frozenset({("percent", 1)}))


class Quantity(NamedTuple):
    value: str
    unit: Unit = NO_UNIT


def split_unit(text: str, is_a_number: bool = False) -> Quantity:
    """An answer's value and unit. Letters that may be variables stay in the value, unless `is_a_number` is set."""
    text = text.strip()
    currency = ""
    if priced := re.fullmatch(r"(-?)(\\\$|[$€£¥₹]) ?([^$]+)", text):
        currency = _CURRENCIES[priced[2][-1]]
        text = priced[1] + priced[3]
    quantity = Quantity(text)
    for end in _END_OF_VALUE.finditer(text, max(0, len(text) - _MAX_CHARACTERS)):
        value = text[: end.end()]
        written = text[end.end() :]
        unit = _read_unit(value, written, is_a_number) if written and re.search(r"\d|\\pi", value) else None
        if unit is not None:
            quantity = Quantity(value.replace(f"{written},", ","), unit)  # Each member of a list may have the unit.
            break
    if currency:
        return Quantity(quantity.value, quantity.unit._replace(powers=quantity.unit.powers | {(currency, 1)}))
    return quantity


def unit_in_prose(value: str, clause: str) -> str:
    """The known unit that opens the clause after a value, or ""."""
    clause = clause[:_MAX_CHARACTERS]
    for word in reversed(list(re.finditer(r"[^ ]+", clause))[:5]):
        if word[0] == "in" and clause[word.end() :].strip():
            continue
        unit = _read_unit(value, f" {clause[: word.end()]}", False)
        if unit and unit.powers and not unit.words:
            return clause[: word.end()].strip()
    return ""


def is_a_word(letters: str) -> bool:
    """Whether the letters read as a word.

    A short product of variables mixes cases, has no vowel, or runs in alphabetical order from a.
    """
    lower = letters.lower()
    if not lower.isascii():
        return not re.search("[α-ω]", lower)
    if len(letters) > 4 or re.fullmatch("[A-Z]{2,}s|pcs|pts|ans|ants", letters):
        return True
    if len(letters) < 3 or letters not in (lower, lower.upper(), lower.title()) or _is_algebra(lower):
        return False
    is_alphabetical = lower.startswith("a") and list(lower) == sorted(lower)
    return bool(re.search("[aeiou]|[^x]y$", lower)) and not is_alphabetical


def _is_algebra(letters: str) -> bool:
    """Whether the letters are variables or constants even when they are set upright."""
    return letters.isascii() and (len(letters) == 1 or bool(re.fullmatch("[abcxyz]+|[uvwxyz]+|[ijk]+", letters)))


def _read_unit(value: str, written: str, is_a_number: bool) -> Unit | None:
    """The unit that is written after a value, or None if that text is something else."""
    text = rewritten(written, _AS_WORDS)
    if not _TERMS.fullmatch(text):
        return None
    measure, *remarks = _REMARK.split(text)
    names = [term[1] for term in _TERM.finditer(measure) if term[1]]
    remarked = {word.lower() for word in re.findall(r"\w+", " ".join(remarks))}
    if _NEVER_UNITS & (remarked | {name.lower() for name in names}):
        return None
    if not names:
        return NO_UNIT if remarks else None
    after_a_decimal = text.startswith(" ") and bool(_DECIMAL.fullmatch(re.split(r"=|\\approx|≈|, ", value)[-1]))
    if _OPENS_UPRIGHT.match(written) or (is_a_number and after_a_decimal):
        if any(_is_algebra(name) and _powers_of(name, _known()) is None for name in names):
            return None
    elif _may_be_variables(names, measure, after_a_decimal):
        return None
    powers, words = _multiply(measure, _known())
    bases = frozenset((base, power) for base, power in powers.items() if power)
    return Unit(bases, frozenset(word.removesuffix("s") for word in words | remarked))


def _may_be_variables(names: list[str], measure: str, after_a_decimal: bool) -> bool:
    """Whether letters in math italics may be variables. `5 m` and `5 m/s` have units, and `5m` and `5 m g` do not."""
    if any(term[2] and _powers_of(term[1], _known()) is None for term in _TERM.finditer(measure)):
        return True  # An unknown word has no power.
    doubtful = [
        name
        for name in names
        if not (_ALWAYS_SYMBOLS.fullmatch(name) or is_a_word(name) or (len(name) > 2 and _powers_of(name, _known())))
    ]
    if not all(map(_SYMBOLS_AFTER_A_DECIMAL.fullmatch, doubtful)):
        return True
    if names[0] not in doubtful:
        return False
    is_a_product = len(doubtful) > 1 and not re.search(r"/|\^-|^ +[NJ] ", measure)
    return not after_a_decimal or is_a_product or measure.lstrip().startswith("/")


def _multiply(measure: str, known: dict[str, Counter[str]]) -> tuple[Counter[str], set[str]]:
    """The powers of base units in a product, and its unknown words. All that follows a slash is the divisor."""
    powers = Counter[str]()
    words = set()
    sign = 1
    from_word = 1
    for term in _TERM.finditer(measure):
        name = term[1]
        if not name:
            sign = -1
        elif name.lower() in _POWER_WORDS:
            from_word = _POWER_WORDS[name.lower()]
        elif (bases := _powers_of(name, known)) is None:
            words.add(name.lower() + (term[2] or ""))
        else:
            exponent = sign * from_word * int(term[2] or term[3] or 1)
            powers.update({base: power * exponent for base, power in bases.items()})
            from_word = 1
    return powers, words


def _powers_of(name: str, known: dict[str, Counter[str]]) -> Counter[str] | None:
    spellings = [name]
    if name in ("AM", "PM", "KM", "CM", "MM", "KG", "Kg", "Km") or len(name) > 2:
        spellings += [name.lower(), name.lower().removesuffix("s")]
    return next((known[each] for each in spellings if each in known), None)


@cache
def _known() -> dict[str, Counter[str]]:
    """Each spelling of a unit, with the powers of base units that it stands for."""
    known: dict[str, Counter[str]] = {}

    def define(entry: str) -> tuple[list[str], Counter[str]]:
        spelled, is_derived, definition = entry.partition("=")
        spellings = spelled.split()
        return spellings, _multiply(definition, known)[0] if is_derived else Counter(spellings[:1])

    for (symbol, *names), bases in map(define, _METRIC.split(";")):
        for prefix, power in _PREFIXES.items():
            short, long = prefix.split(" ")
            scaled = bases.copy()
            scaled["10"] += power
            known |= dict.fromkeys([short + symbol, *(long + name for name in names)], scaled)
    for spellings, bases in map(define, _OTHERS.split(";")):
        known |= dict.fromkeys(spellings, bases)
    return known
