"""Finds `\\boxed{}` and answer tags in text."""

import re
from typing import NamedTuple

_OPENING = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| (?=(\d+|[A-Z])\b))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


class Box(NamedTuple):
    """The span and content of a box or a pair of answer tags."""

    start: int
    end: int
    content: str | None
    """None if the box is never closed."""


def boxes(text: str) -> list[Box]:
    """The outermost boxes of a text, in order."""
    found = list[Box]()
    at = 0
    while opening := _OPENING.search(text, at):
        box = Box(opening.start(), opening.end(1), opening[1]) if opening[1] else _read_to_closing_brace(text, opening)
        found.append(box)
        at = box.end
    return found


def answer_tags(text: str) -> list[Box]:
    return [Box(*tag.span(), tag[1]) for tag in _TAGGED.finditer(text)]


def tagged_answer(text: str) -> str:
    """What the last answer tags hold, or else the last box, or else the last line."""
    tagged = answer_tags(text) or boxes(text)
    answer = tagged[-1].content if tagged else text.strip().rpartition("\n")[2]
    return (answer or "").strip()


def _read_to_closing_brace(text: str, opening: re.Match[str]) -> Box:
    depth = 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return Box(opening.start(), brace.end(), text[opening.end() : brace.start()])
    # Of several that are left open, only the last can matter. Trying each would take quadratic time.
    *_, last = _OPENING.finditer(text, opening.start())
    return Box(opening.start(), len(text) if last.start() == opening.start() else last.start(), None)


def after_thinking(response: str) -> str | None:
    """The text after the last `</think>`, or None if the thinking never ends."""
    rest = response.rpartition("</think>")[2]
    return None if "<think>" in rest else rest
