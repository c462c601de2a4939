"""The graders for multiple choice, and for numbers within a tolerance."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from megatron_rl.data.markup import Box, after_thinking, boxes
from megatron_rl.rewards.math_answers import REMARK, final_answer, last_boxes, on_one_line, plain_characters
from megatron_rl.rewards.math_equality import value_of

_ANSWER_MARKER = re.compile(
    r"<answer>|####|\b(?:answer|(?:correct|right|best) (?:option|choice))(?: is\b| would be\b|\W{0,2}:)", re.I
)
_MAX_MARKERS = 20
_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf)|</answer>.*|[*{}$`]|\\[()\[\]]", re.DOTALL)
_LEAD = re.compile(r"[\s:]*(?:(?:the )?(?:option|choice|letter)\s+)?", re.IGNORECASE)
_LETTER = r"\(?\b([A-Z])\b\)?"
_LIST = re.compile(
    rf"{_LETTER}(?:[^.\n]{{0,80}}\b(?:or|and)\b|\s*[,/&;]|\s)\s*(?:option )?{_LETTER}(?:\W*$|[.,)]| or\b| [A-Z]\b)"
)
# "A" and "I" before a word are English.
_OPENING_LETTER = re.compile(
    r"\(([A-Za-z])\)|([A-Za-z])(?=[.):,]|\s*$)|([B-HJ-Z])(?=\s)|([AI])(?=\s+(?:[^a-z\s]|(?:because|since|as|is)\s))"
)
_ITEM = re.compile(r"\W*([A-Z])[.):]\s")
_NAMED = re.compile(r"\(([A-Z])\)|\b[Oo]ption ([A-Z])\b|\b([A-Z])(?=\W*$| is (?:the )?(?:correct|right))")


def final_choice(response: str, options: Sequence[str]) -> str | None:
    """The letter in the last box, or after the last marker such as "Answer:", or in the last or first line."""
    text = after_thinking(response)
    if text is None:
        return None
    if found := boxes(text):
        return _chosen_letter(last_boxes(text, found) or "", options)
    if tags := [Box(*tag.span(), tag[1]) for tag in re.finditer(r"<answer>([^<]*)</answer>", text)]:
        text = text[: tags[-1].start] + f"<answer>{last_boxes(text, tags)}</answer>" + text[tags[-1].end :]
    text = on_one_line(text)
    for marker in reversed(list(_ANSWER_MARKER.finditer(text))[-_MAX_MARKERS:]):
        lines = _lines(text[marker.end() :].lstrip(": *"))
        if not REMARK.match(lines[0]) and not _is_a_listing(lines[:2]):
            return _chosen_letter(lines[0], options)
    lines = _lines(text)
    last = None if _is_a_listing(lines[-2:]) else _chosen_letter(lines[-1], options)
    opens_with_it = re.match(r"\W*[A-Z](?:[.):]|\W*$)", lines[0]) and not any(map(_ITEM.match, lines[1:]))
    return last or (_chosen_letter(lines[0], options) if opens_with_it else None)


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()] or [""]


def _is_a_listing(lines: list[str]) -> bool:
    """Whether these lines list several options, and so choose none."""
    return len({item[1] for item in map(_ITEM.match, lines) if item}) > 1


def _chosen_letter(statement: str, options: Sequence[str]) -> str | None:
    """The one option that a statement chooses, by its letter or by its text."""
    text = _STYLE.sub("", statement).strip()
    letters = ascii_uppercase[: len(options) or 10]
    text = _LEAD.sub("", text, count=1)
    quoted = [letter for letter, option in zip(letters, options, strict=False) if _plain(option) == _plain(text)]
    for letter, option in zip(letters, options, strict=False):
        if (
            text[:1] == letter
            and not text[1:2].isalnum()
            and _plain(text[1:]).strip("(-.:) ") == _plain(option).strip("(-.:) ")
        ):
            return letter
    if opening := _OPENING_LETTER.match(text):
        letter = str(opening[opening.lastindex or 0]).upper()
        option_text = options[letters.index(letter)] if letter in letters and options else ""
        # An option may itself read "A and B".
        rest = text.replace(_STYLE.sub("", option_text).strip(" ."), "", 1) if len(option_text) > 1 else text
        if letter in letters and not _LIST.match(rest):
            return letter
    if len(quoted) == 1:
        return quoted[0]
    named = {letter for found in _NAMED.findall(text) for letter in found if letter and letter in letters}
    is_plain = not _LIST.search(text) and not re.search(r"\bnot\b|n't\b", text)
    return named.pop() if len(named) == 1 and is_plain else None


def _plain(text: str) -> str:
    return " ".join(_STYLE.sub("", text).lower().split()).rstrip(".")


def quantity(text: str) -> float | None:
    """The value at the end of an answer or an equation. Units are dropped, and not converted."""
    return value_of(re.split(r"=|\\approx|\u2248", plain_characters(text))[-1].strip().rstrip("\\% "))


def numeric_reward(response: str, references: Sequence[str], tolerance: float) -> float:
    value = quantity(final_answer(response) or "")
    expected = [each for each in map(quantity, references) if each is not None]
    if not expected:
        raise ValueError(f"the reference {references[0]!r} is not a number")
    # A hair more, so that rounding cannot put the bound itself outside.
    return float(value is not None and any(abs(value - each) <= (tolerance + 1e-12) * abs(each) for each in expected))
