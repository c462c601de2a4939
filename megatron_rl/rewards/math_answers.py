"""Finds a response's final answer. Earlier guesses, and lists of guesses, earn nothing."""

import re
from itertools import pairwise

from megatron_rl.data.latex import Box, boxes
from megatron_rl.rewards.shaping import after_thinking

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
_POWER = r" ?(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}]) ?10\^(?:\{[-+]?\d+\}|\([-+]?\d+\)|[-+]?\d+)"
_TAIL = rf"(?:[eE][-+]?\d+\b|{_POWER}|\^(?:\{{[^}}]*\}}|-?\d+)|/\d+| \d+/\d+| (?:thousand|million|billion|trillion)\b)?"
# A minus after an operand subtracts; it is no sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:\\?\$)?{_DIGITS}{_TAIL}")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# #### before a word at the start of a line is a heading.
_MARK = re.compile(r"(?<=\S )####|^####(?=[^A-Za-z\n]+$)|\banswer(?: is\b:?|\W{0,2}:)\**", re.IGNORECASE | re.MULTILINE)
_FORMULA = re.compile(
    r"\$+([^$\n]*[^$\s])\s*\$(?!\d)|\\\((.{1,999}?)\\\)|\\\[(.{1,999}?)\\\]|((?<!\d)-?\d*\\[dt]?(?:frac|sqrt)\S{0,999}\})",
    re.DOTALL,
)
_WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{3,}|\bor\b")
_SENTENCE_END = re.compile(r"[.!?]\**\s")
_GUESSES = re.compile(r"\bor\b|^\W*\d+(?:, | and )\d")
_WORKING = re.compile(r"\b(?:is|get|gives|equals|makes|but)\b")
_OR = re.compile(r"[\s,$]*or(?: maybe| perhaps| possibly)?[\s$]*")
_LISTING = re.compile(r"[\s,;$]*(?:and\b)?[\s$]*")
_SPACING = re.compile(r"\\text|\\q?quad|\\[()\[\], ]|[{}$\s]")


def final_answer(response: str) -> str | None:
    """The last box; else what follows the last answer mark; else the last quantity."""
    if (text := after_thinking(response)) is None:
        return None
    text = text.replace("\N{MINUS SIGN}", "-")
    if found := boxes(text):
        return last_boxes(text, found)
    mark = max([*_TAGGED.finditer(text), *_MARK.finditer(text)], key=re.Match.end, default=None)
    if mark is None:
        return _last_quantity(text)
    return _stated_answer(mark[1].strip() if mark.lastindex else text[mark.end() :])


def last_boxes(text: str, found: list[Box]) -> str | None:
    """Boxes joined by commas, "or" or "and" are one answer: a list. So are three or more in a row."""
    run, is_list = [found[-1]], False
    for box in reversed(found[:-1]):
        if (gap := _SPACING.sub("", text[box.end : run[-1].start])) not in ("", ",", ";", "or", ",or", "and", ",and"):
            break
        run.append(box)
        is_list |= bool(gap) or len(run) > 2
    if run[0].content is None:
        return None
    contents = [(box.content or "").strip() for box in reversed(run if is_list else run[:1])]
    return ", ".join(dict.fromkeys(contents))


def _stated_answer(rest: str) -> str | None:
    """`rest` follows a mark. If it goes on to work the answer out, its end counts and not its start."""
    line = rest.strip().partition("\n")[0]
    if rest.lstrip(" *").startswith("\n") and _WORD.search(line):
        return _last_quantity(rest)
    statement = _SENTENCE_END.split(line)[0].strip(" *").rstrip(" .*")
    quantities = [text for _, _, text in _quantities(statement)]
    if not _WORD.search(statement) and not _FORMULA.search(statement):
        return _result(statement) or _last_quantity(rest)
    if len(set(quantities)) <= 1:
        return quantities[0] if quantities else _last_quantity(rest) or statement
    if _GUESSES.search(statement):
        return None
    if "=" in statement or _WORKING.search(statement):
        return quantities[-1]
    return _last_quantity(rest) if statement[0].isalpha() else quantities[0]


def _result(formula: str) -> str:
    """Of arithmetic, what it comes to. An equation with letters in it may be the answer itself."""
    working, _, result = formula.rpartition("=")
    return formula if re.search(r"(?<![\\A-Za-z])[A-Za-z]", working) and formula.count("=") == 1 else result


def _quantities(text: str) -> list[tuple[int, int, str]]:
    """Formulas and numbers, in order, with their places. A number inside a formula is no answer by itself."""
    found, start = [], 0
    for formula in [*_FORMULA.finditer(text), None]:
        numbers = _NUMBER.finditer(text, start, formula.start() if formula else len(text))
        found += [(*number.span(), number[0]) for number in numbers]
        if formula:
            found.append((*formula.span(), _result(formula[formula.lastindex or 0])))
            start = formula.end()
    return found


def _last_quantity(text: str) -> str | None:
    found = [each for each in _quantities(text) if re.search(r"\d|\\", each[2])][-3:]
    gaps = [text[a[1] : b[0]] for a, b in pairwise(found) if a[2] != b[2]]
    is_a_list = len(gaps) == 2 and all(map(_LISTING.fullmatch, gaps))
    if not found or is_a_list or (gaps and found[-1][2] != found[-2][2] and _OR.fullmatch(gaps[-1])):
        return None
    return found[-1][2]
