"""Finds a response's final answer. Earlier guesses, and lists of guesses, earn nothing."""

import re
from itertools import pairwise
from typing import NamedTuple

from megatron_rl.data.markup import Box, after_thinking, answer_tags, boxes

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
_POWER = r" ?(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}]) ?10\^(?:\{[-+]?\d+\}|\([-+]?\d+\)|[-+]?\d+)"
_TAIL = rf"(?:[eE][-+]?\d+\b|{_POWER}|\^(?:\{{[^}}]*\}}|-?\d+)|/\d+| \d+/\d+| (?:thousand|million|billion|trillion)\b)?"
# A minus after an operand subtracts; it is no sign. A unit's power, as in m/s^2, is no number.
_NUMBER = re.compile(rf"(?:[A-Za-z]\^\{{?-?\d+|[A-Za-z]m[23]\b)|((?:(?<![\w)])-)?(?:\\?\$)?{_DIGITS}{_TAIL})")
# #### before a word at the start of a line is a heading.
_ANSWER_MARKER = re.compile(
    r"(?<=\S )####|^####(?=[^A-Za-z\n]+$)|\banswer(?: is\b:?|\W{0,2}:)\**", re.IGNORECASE | re.MULTILINE
)
_FUNCTIONS = r"(?:sqrt|log|ln|exp|sin|cos|tan)"
_BARE = rf"[^\s$]{{0,40}}?(?:\\(?:[dt]?frac|sqrt|pi)(?![a-z])|(?<![a-z]){_FUNCTIONS}\()(?:[^\s$]{{0,999}}[\w}})])?"
_FORMULA = re.compile(rf"\$\$?([^$\n]*[^$\s])\s*\$(?!\d)|\\\((.{{1,999}}?)\\\)|(?<![^\s=])({_BARE})", re.DOTALL)
_DISPLAY = re.compile(r"\$\$(.{1,999}?)\$\$|(?<!\\)\\\[(.{1,999}?)\\\]", re.DOTALL)
_NOT_PROSE = re.compile(rf"\\(?:text|mathrm|mbox|begin|end)\w*\{{[^{{}}]*\}}|\\[A-Za-z]+|{_FUNCTIONS}\(")
_JOINER = re.compile(r",? (?:and|or) ")
_SENTENCE_END = re.compile(r"(?<!\\)[.!?]\**\s")
_GUESSES = re.compile(r"\bor\b|^\W*\d+\$?(?:, | and )\$?\d")
_WORKING = re.compile(r"\b(?:is|get|gives|equals|makes|but)\b")
_OR = re.compile(r"[\s,$]*or(?: maybe| perhaps| possibly)?[\s$]*")
_LISTING = re.compile(r"[\s,;$]*(?:and\b)?[\s$]*")
_SPACING = re.compile(r"\\text|\\q?quad|\\[()\[\], ]|[{}$\s]|\b[a-z](?:_\d)? ?=")
_BETWEEN_GUESSES = re.compile(r"[,;]?(?:and|or(?:maybe|perhaps|possibly)?)?")
_SUPERSCRIPTS = "\u2070\xb9\xb2\xb3\u2074\u2075\u2076\u2077\u2078\u2079\u207b"
_PLAIN = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\xa0": " ", "\u202f": " ", "\u20ac": "", "\xa3": "", "\u03c0": "\\pi "}
)
REMARK = re.compile(r"\W*(?:correct|right|valid|reasonable|consistent|verified|confirmed|based|supported)\b(?! angle)")
"""Words that, after "the answer is", talk about the answer without giving one."""


class _Quantity(NamedTuple):
    start: int
    end: int
    text: str


def plain_characters(text: str) -> str:
    """Replaces Unicode signs, spaces and superscripts with ASCII and LaTeX."""
    powers = str.maketrans(_SUPERSCRIPTS, "0123456789-")
    return re.sub(f"[{_SUPERSCRIPTS}]+", lambda power: f"^{{{power[0].translate(powers)}}}", text.translate(_PLAIN))


def on_one_line(text: str) -> str:
    """Turns display formulas into inline ones."""
    return _DISPLAY.sub(lambda found: f"${' '.join((found[1] or found[2]).split())}$", text)


def final_answer(response: str) -> str | None:
    """The last box, or else what follows the last marker such as "Answer:", or else the last quantity."""
    text = after_thinking(response)
    if text is None:
        return None
    text = plain_characters(text)
    if found := boxes(text):
        return last_boxes(text, found)
    text = on_one_line(text)
    tags = answer_tags(text)
    markers = [marker.end() for marker in _ANSWER_MARKER.finditer(text) if not REMARK.match(text, marker.end())]
    if tags and tags[-1].end >= max(markers, default=0):
        return _stated_answer(last_boxes(text, tags) or "")
    return _stated_answer(text[markers[-1] :]) if markers else _last_quantity(text)


def last_boxes(text: str, found: list[Box]) -> str | None:
    """The last box's content. Boxes joined by commas, "or" or "and", or three in a row, make one answer: a list."""
    run = [found[-1]]
    is_list = False
    for box in reversed(found[:-1]):
        gap = _SPACING.sub("", text[box.end : run[-1].start])
        if not _BETWEEN_GUESSES.fullmatch(gap):
            break
        run.append(box)
        if gap or len(run) > 2:
            is_list = True
    if run[0].content is None:
        return None
    contents = [(box.content or "").strip() for box in reversed(run if is_list else run[:1])]
    return ", ".join(dict.fromkeys(contents))


def _is_prose(text: str) -> bool:
    """Whether the text has words outside its formulas."""
    outside = re.sub(r"\$[^$]+\$(?!\d)|\\\(.+?\\\)", " ", text)
    return bool(re.search(r"[A-Za-z]{3,}|\b(?:is|in|of|to|so)\b", _NOT_PROSE.sub(" ", _JOINER.sub(", ", outside))))


def _stated_answer(rest: str) -> str | None:
    """The answer in the text after a marker. If that text goes on to work the answer out, its end counts."""
    line = rest.strip(" *\n").partition("\n")[0]
    if rest.lstrip(" *").startswith("\n") and _is_prose(line):
        return _last_quantity(rest)
    statement = _SENTENCE_END.split(line)[0].strip(" *").rstrip(" .*")
    if not _is_prose(statement):
        formula = _JOINER.sub(", ", re.sub(r"(?<!\\)\$|\\[()]|\*\*", "", statement))
        return _right_hand_side(formula).strip() or _last_quantity(rest)
    quantities = [quantity.text for quantity in _quantities(statement)]
    if len(set(quantities)) <= 1:
        return quantities[0] if quantities else _last_quantity(rest) or statement
    if _GUESSES.search(statement):
        return None
    bold = _quantities(" ".join(re.findall(r"\*\*(.+?)\*\*", statement)))
    if len(bold) == 1:
        return bold[0].text
    if "=" in statement or _WORKING.search(statement):
        return quantities[-1]
    return _last_quantity(rest) if statement[0].isalpha() else quantities[0]


def _right_hand_side(formula: str) -> str:
    """The result of arithmetic. An equation with letters, or a list, stays whole, since it may be the answer."""
    working, _, result = formula.lstrip("\u2248~ ").rpartition("=")
    has_letters = re.search(r"(?<![\\A-Za-z])[A-Za-z]", working)
    return formula if has_letters and ("=" not in working or re.search(r"=[^=]*,", working)) else result


def _quantities(text: str) -> list[_Quantity]:
    """The text's formulas and numbers, in order. A number inside a formula is no answer by itself."""
    found = []
    start = 0
    for formula in [*_FORMULA.finditer(text), None]:
        numbers = _NUMBER.finditer(text, start, formula.start() if formula else len(text))
        found += [_Quantity(*number.span(), number[1]) for number in numbers if number[1]]
        if formula:
            found.append(_Quantity(*formula.span(), _right_hand_side(formula[formula.lastindex or 0])))
            start = formula.end()
    return found


def _last_quantity(text: str) -> str | None:
    """The last number or formula, unless it ends a list of guesses."""
    found = [each for each in _quantities(text) if re.search(r"\d|\\", each.text)][-3:]
    gaps = [text[a.end : b.start] for a, b in pairwise(found) if a.text != b.text]
    is_a_list = len(gaps) == 2 and all(map(_LISTING.fullmatch, gaps))
    if not found or is_a_list or (gaps and found[-1].text != found[-2].text and _OR.fullmatch(gaps[-1])):
        return None
    return found[-1].text
