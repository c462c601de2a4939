"""Splits a unit off a value, and says whether two units clash. Nothing is converted.

Letters after a number may be a unit or variables, and the reference decides. In a reference they are variables unless
they are plainly a unit. In an answer they are a unit unless they are plainly variables, which leaves a bare number that
only a reference without variables can equal.

A library of units such as Pint would know too many: it takes the products `at`, `ab` and `kT` for units.
"""

# ruff: noqa: RUF001 - the characters of other scripts are meant.

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from megatron_rl.rewards.notation import NUMBER_WORDS, SCALES, Rewrites, rewritten

# Each entry has a unit's symbol and its names, and after "=" what it is made of.
_METRIC = (
    "m meter metre; g gram gramme; s second sec; A ampere amp; K kelvin; mol mole; L liter litre = dm^3; l = L; "
    "N newton = kg m/s^2; J joule = N m; W watt = J/s; Pa pascal = N/m^2; Hz hertz = /s; C coulomb = A s; "
    "V volt = W/A; Ω ohm = V/A; S siemens = A/V; F farad = C/V; Wb weber = V s; T tesla = Wb/m^2; "
    "H henry henries = Wb/A; M molar = mol/L; eV electronvolt; cal calorie; B byte; bar bar; rad radian; pc parsec"
)
_OTHERS = (
    "min minute 分钟; h hr hour 小时; day d 天; week wk; month; yr y year 年; in inch inches; ft foot feet; yd yard; "
    "mi mile; lb pound; oz ounce; ton t tonne 吨; gal gallon; qt quart; pint; cup; tsp teaspoon; tbsp tablespoon; "
    "acre; ha hectare; atm atmosphere; mmHg; dB decibel; G gauss; hp; rpm; bpm; wpm; ppm; ppb; mAh; amu u; Å angstrom; "
    "degree deg 度; percent pct; dollar usd buck; cent; euro eur; yuan yen 元; rupee; am; unit; "
    "mph = mi/h; kph kmh kmph = km/h; mpg = mi/gal; Wh = W h; kWh = kW h; Nm = N m; Ns = N s; kgm = kg m; cc = cm^3; "
    "米 = m; 厘米 = cm; 毫米 = mm; 分米 = dm; 千米 公里 = km; gm 克 = g; kilo 千克 公斤 = kg; 秒 = s; ltr 升 = L; "
    "毫升 = mL; st nd rd th ="
)
_PREFIXES = {"p pico": -12, "n nano": -9, "u micro": -6, "μ micro": -6, "m milli": -3, "c centi": -2, "d deci": -1}
_PREFIXES |= {" ": 0, "k kilo": 3, "M mega": 6, "G giga": 9, "T tera": 12}
_CURRENCIES = {"$": "dollar", "¢": "cent", "€": "euro", "£": "pound", "¥": "yuan", "₹": "rupee"}
_MONEY = {"dollar", "cent", "euro", "yuan", "rupee"}
# People leave these out, as in "5 hours" for 5 hours per week, and 25 C for 25 °C.
_OFTEN_LEFT_OUT = {("day", -1), ("week", -1), ("month", -1), ("yr", -1), ("mol", -1), ("degree", 1)}
_POWER_WORDS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
# These change a value, deny it, or offer another.
_NEVER_UNITS = NUMBER_WORDS | {"or", "not", "maybe", "least", "most", "plus", "minus", "factorial", "half", "halves"}
_NEVER_UNITS |= {"dozen", "lakh", "crore", "hundredths", "pi", "sqrt", "sin", "cos", "tan", "cot", "csc", "log", "ln"}
_NEVER_UNITS |= {"exp", "alpha", "beta", "theta", "omega"}

_GAP = r"(?:[\s~]|\\[ ,;:!]|\\q?quad)"
_UPRIGHT = r"\\(?:text(?:rm|normal|bf|it)?|mathrm|mbox|operatorname)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
_SIGN = r"\^\{?\\circ|\\?[%$]|[°¢€£¥Å]|[^\x00-\u03ff]"
_MARKED = re.compile(rf"(?:{_GAP}|\\mu|\\frac\{{|[(\[/])*(?:{_UPRIGHT}|\{{?\\rm\b|{_SIGN})")
_AS_WORDS: Rewrites = [
    (r"\^\{?(?:\\(?:text|mathrm)\{)?(st|nd|rd|th)\}*$", r" \1"),
    (rf"{_UPRIGHT}|\{{\\rm\b([^{{}}]*)\}}|\\rm\b", r" \1\2 "),
    (rf"{_GAP}|\\cdot|[·⋅.]|(?<=[a-z])\*(?=[a-z])|\{{\}}|,(?= [a-z]{{2}})|(?<=[a-z]{{3}})!", " "),
    (r"\^ *(?:\{ *\\circ *\}|\\circ)|\\(?:text)?degree|°", " degree "),
    (r"(?i)(?:\bdeg(?:ree)?s? +)?\b(?:celsius|centigrade)\b", " degree C"),
    (r"(?i)(?:\bdeg(?:ree)?s? +)?\bfahrenheit\b", " degree F"),
    (r"(?i)\bdegrees? +(?:k|kelvin)\b", " kelvin"),
    (r"\\?%|\bper cent\b", " percent "),
    (r"\\?([$¢€£¥₹])", lambda sign: f" {_CURRENCIES[sign[1]]} "),
    (r"^'$", " ft"),
    (r"(?:\b([kMm]) *)?(?:\\Omega|Ω)", r" \1Ω"),
    (r"(?:\\mu(?![a-z])|μ) *", " μ"),
    (r" *\^ *(?:\{ *(-?\d) *\}|\((-?\d)\))", r"^\1\2"),
    (r" +\^", "^"),
    (r"\bms(?=\^-)", "m s"),
    (r"(?<=eV) */ *c", "/lightspeed"),
    (r" +squared\b", "^2"),
    (r" +cubed\b", "^3"),
    ("平方", " square "),
    ("立方", " cubic "),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r" \1/\2"),
    (r"\bper\b|每| (?:an?|each|every)(?= (?:second|minute|hour|day|week|month|year)\b)", " /"),
]
_TERM_WORD = r"[^\W\d_]++(?:(?:[-']|\\?&)[^\W\d_]++)*+"
_TERM = re.compile(rf"/|({_TERM_WORD})(?:\^(-?\d)|([23]))?")
# This captures nothing. In early releases of Python 3.12, a group inside a possessive repeat may raise SystemError.
_TERMS = re.compile(rf"(?:/|{_TERM_WORD}(?:\^-?\d|[23])?|[ ()\[\]])++")
_REMARK = re.compile(r" (?:an?|each|every|of|for|to|in|at|on) +(?=[A-Za-z]{2})| each *$")
_END_OF_VALUE = re.compile(r"(?:[\d})]|\\pi(?![a-z]) ?|illion|thousand|hundred|[万亿])(?!\d)")
# What a number may hold besides digits.
_IN_A_NUMBER = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|times|cdot|left|right)|(?<=\d)(?:[eE][-+]?\d| ?x ?10)|\^[{(]?[-+]|^ *[-+]|"
    + "|".join(SCALES)
)
# One letter, a run such as abc or xy, consonants that are no plural, mixed cases, or Greek.
_VARIABLES = re.compile(r"[A-Za-z]|a?b?c?x?y?z?|[b-df-hj-np-tv-xz]*[b-df-hj-np-rtv-xz]|[a-z][A-Z][A-Za-z]?|[α-ω]+")
# In a reference, a run of up to three letters is taken for a product.
_WORD = re.compile(r"(?!abc|mg)[^\W\d_α-ω][a-z'-]{3,}|men")
_MAX_CHARACTERS = 120


class Unit(NamedTuple):
    """A unit in a form that does not depend on its spelling."""

    powers: frozenset[tuple[str, int]] = frozenset()
    """The power of each base unit. A metric prefix is a power of "10"."""
    words: str = ""
    """The stems of the words that are no known unit, such as "apples" or "north of east"."""

    def clashes_with(self, other: "Unit") -> bool:
        """Whether the units differ. No unit clashes with a missing one."""
        if NO_UNIT in (self, other):
            return False
        if self.words and other.words and not (self.words in other.words or other.words in self.words):
            return True
        fewer, more = sorted([self.powers, other.powers], key=len)
        if "unit" in dict(fewer | more):  # Square units may be square metres.
            return len({max((power for base, power in each if base != "10"), default=0) for each in (fewer, more)}) > 1
        left_out = more - fewer
        is_a_count = dict(fewer).keys() <= _MONEY if fewer else bool(self.words and other.words)
        is_a_rate = is_a_count and all(power < 0 for _, power in left_out)
        is_an_angle = Unit(frozenset({("degree", 1)})) in (self, other)
        return not (fewer <= more and (is_a_rate or is_an_angle or (bool(fewer) and left_out <= _OFTEN_LEFT_OUT)))


NO_UNIT = Unit()
PERCENT = Unit(frozenset({("percent", 1)}))


class Quantity(NamedTuple):
    value: str
    unit: Unit = NO_UNIT


def read_reference(text: str) -> Quantity:
    """A reference's value and unit. `5 m` and `\\frac12 kg` have units, and `5m` and `\\frac12 m` are formulas."""

    def is_a_unit(number: str, written: str, names: list[str]) -> bool:
        if any(len(name) > 3 and _powers_of(name) for name in names):  # Such as 5hours or 12\pi square feet.
            return True
        if not written.startswith(" ") or _has_variables(written, names):
            return False
        if number == "1" or any(_WORD.fullmatch(name) or name in _POWER_WORDS for name in names):
            return True  # Nobody writes a coefficient of 1.
        is_decimal = not re.search(r"\\(?:.?frac|sqrt|pi)|/", number)
        is_seldom_a_product = re.match(r" +(?:[cmk]m|kg|ml|ft|in|yd|lb|oz|Hz|m/s|[a-z]{3})\b", written)
        return bool(is_decimal or is_seldom_a_product) and all(_powers_of(name) is not None for name in names)

    return _split(text, is_a_unit)


def read_answer(text: str) -> Quantity:
    """An answer's value and unit, where a number is asked for. `\\frac12 m` has a unit, and `5m` and `5 xy` do not."""

    def is_a_unit(_: str, written: str, names: list[str]) -> bool:
        is_set_apart = written.startswith(" ") or (len("".join(names)) > 1 and _powers_of(names[0]) is not None)
        return is_set_apart and not _has_variables(written, names)

    return _split(text, is_a_unit)


def read_measure(text: str) -> Quantity:
    """The value and unit of what is known to be a measure, in which any letters are the unit."""
    return _split(text, lambda _number, _written, names: names != ["i"])


def unit_in_prose(clause: str) -> str:
    """The known unit that opens the clause after a number, or ""."""
    for word in reversed(list(re.finditer(r"[^ ]+", clause[:_MAX_CHARACTERS]))[:5]):
        if word[0] in ("in", "A") and clause[word.end() :].strip():
            continue
        written = rewritten(clause[: word.end()], _AS_WORDS)
        names = _names(written)
        is_known = all(_powers_of(name) for name in set(names) - _POWER_WORDS.keys())
        if is_known and _may_be_a_unit(written) and not (_has_variables(written, names) or re.match(" */", written)):
            return clause[: word.end()].strip()
    return ""


def is_a_number(value: str) -> bool:
    """Whether the value is a number such as `5`, `1+\\sqrt5` or `4:30`, unlike the start of `2 + 3 kg`."""
    rest = _IN_A_NUMBER.sub(" ", value)
    is_a_sum = re.search("[-+]", re.sub(r"\{.*\}|\(.*\)", "", rest)) and "\\sqrt" not in value
    return not (is_a_sum or re.search("[A-Za-zα-ω]", rest))


def may_be_variables(letters: str) -> bool:
    """Whether the letters could hardly be a word, as with `x`, `abc`, `mgh` and `nRT`."""
    return bool(_VARIABLES.fullmatch(letters))


def _has_variables(written: str, names: list[str]) -> bool:
    """Whether letters in italics include variables, as in `m v^2` and `m g`, and unlike `m/s` and `N m`."""
    unknown = [name for name in names if _powers_of(name) is None and name not in _POWER_WORDS]
    if any(map(may_be_variables, unknown)) or {"d", "t", "u", "y"} & set(names):  # These are units only when upright.
        return True
    if any(term[2] and term[1] in unknown for term in _TERM.finditer(written)) or re.match(r" */(?!hr)..?\b", written):
        return True
    return sum(len(name) == 1 and name.isascii() for name in names) > 1 and not re.search(r"/|\^-|^ *[NJ] ", written)


def _split(text: str, is_a_unit: Callable[[str, str, list[str]], bool]) -> Quantity:
    """Splits off a unit that is marked as one, as by `\\text{}` or a sign, or that `is_a_unit` accepts.

    `is_a_unit` is asked only about italics after a number. It gets the number, the text after it, and its words.
    """
    text = text.strip()
    currency = NO_UNIT
    if priced := re.fullmatch(r"(-?)\\?([$€£¥₹]) ?([^$]+)", text):
        currency = _unit(_CURRENCIES[priced[2]])
        text = priced[1] + priced[3]
    for end in _END_OF_VALUE.finditer(text, max(0, len(text) - _MAX_CHARACTERS)):
        value = text[: end.end()]
        rest = text[end.end() :]
        written = rewritten(rest, _AS_WORDS)
        if not (re.search(r"\d|\\pi", value) and _may_be_a_unit(written)):
            continue
        names = _names(_REMARK.split(written)[0])
        number = re.split(r"=|\\approx|≈|, ", value)[-1]
        if _MARKED.match(rest):
            is_unit = not _is_upright_variable(rest, names)
        else:
            is_unit = bool(names) and is_a_number(number) and is_a_unit(number, written, names)
        if is_unit:
            unit = _unit(written)
            value = value.replace(f"{rest},", ",")  # Each member of a list may have the unit.
            return Quantity(value.strip(), unit._replace(powers=unit.powers | currency.powers))
    return Quantity(text, currency)


def _may_be_a_unit(written: str) -> bool:
    """Whether the text is only words and their powers, none of which changes or denies the value."""
    words = [name.lower() for name in _names(written)]
    if not (words and _TERMS.fullmatch(written)) or written.count("(") != written.count(")"):
        return False
    return _NEVER_UNITS.isdisjoint(words) and words[-1] not in ("wrong", "incorrect")


def _is_upright_variable(rest: str, names: list[str]) -> bool:
    """Whether upright letters are a variable or a constant all the same, as in `4\\mathrm{i}` and `4\\mathrm{xy}`."""
    is_set_apart = re.search(_GAP, rest)
    return any(
        re.fullmatch("[eijkxz]|[xyz]{2,}" if is_set_apart else "[a-fi-kn-rt-z]|d?[xyz]+", name) for name in names
    )


def _names(written: str) -> list[str]:
    return [term[1] for term in _TERM.finditer(written) if term[1]]


def _unit(written: str) -> Unit:
    measure, *remarks = _REMARK.split(written)
    powers, words = _multiply(measure, _known())
    if powers["unit"] == 1:
        del powers["unit"]
    bases = frozenset((base, power) for base, power in powers.items() if power)
    if bases or words:
        words += _names(" ".join(remarks))
    return Unit(bases, "".join(f" {re.sub('[iy]?e?s?$', '', word.lower()) or word} " for word in words))


def _multiply(measure: str, known: dict[str, Counter[str]]) -> tuple[Counter[str], list[str]]:
    """The powers of base units in a product, and its unknown words. All that follows a slash is the divisor."""
    powers = Counter[str]()
    words = []
    sign = 1
    from_word = 1
    for term in _TERM.finditer(measure):
        name = term[1]
        if not name:
            sign = -1
        elif name.lower() in _POWER_WORDS:
            from_word = _POWER_WORDS[name.lower()]
        elif (bases := _powers_of(name, known)) is None and not may_be_variables(name):
            words.append(name + (term[2] or ""))
        else:
            exponent = sign * from_word * int(term[2] or term[3] or 1)
            factors = {name: 1} if bases is None else bases  # A symbol that is not known is a base of its own.
            powers.update({base: power * exponent for base, power in factors.items()})
            from_word = 1
    return powers, words


def _powers_of(name: str, known: dict[str, Counter[str]] | None = None) -> Counter[str] | None:
    """The powers of base units that a name such as `km` or `kilowatt-hours` stands for, or None if it is no unit."""
    known = known or _known()
    powers = Counter[str]()
    for part in name.split("-"):
        spellings = [part]
        if part in ("AM", "PM", "KM", "CM", "MM", "KG", "Kg", "Km") or len(part) > 2:
            spellings += [part.lower(), part.lower().removesuffix("s")]
        if (bases := next((known[each] for each in spellings if each in known), None)) is None:
            return None
        powers.update(bases)
    return powers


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
    del known["kT"], known["pV"]  # In thermodynamics these are products.
    return known
