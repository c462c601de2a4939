"""Finds the option that a response chooses."""

# ruff: noqa: RUF001 - the quotation marks are meant.

import re
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase

from more_itertools import tail

from megatron_rl.data.markup import answer_tags, boxes
from megatron_rl.rewards.math_answers import (
    ANSWER_IS,
    SEVERAL,
    NoAnswerError,
    last_boxes,
    marker_ends,
    on_one_line,
    reply_of,
)
from megatron_rl.rewards.notation import plain_text

# #### before a word is a heading.
_ANSWER_MARKER = re.compile(
    rf"<answer>|####(?! *(?:[A-Z]{{2}}|[AI] [a-z]))|{ANSWER_IS}|\banswer\W{{0,3}}[-=\u2014](?= ?\W{{0,2}}(?-i:[A-Z])\b)"
    r"|\b(?<!second )(?:correct|right|best) (?:option|choice)(?: is\b| would be\b|\W{0,2}:)|\banswer would be\b",
    re.IGNORECASE,
)
# Only a sentence that opens with the marker takes a box back. Any other is a remark.
_RESTATEMENT = re.compile(
    rf"<answer>|(?:^|[.!] )[*# ]{{0,9}}(?:(?:no|wait|actually|so|the|my|final|correct),? ){{0,4}}(?:{ANSWER_IS})",
    re.IGNORECASE | re.MULTILINE,
)
_COUNTERFACTUAL = re.compile(r"\b(?:were|had|otherwise)\b[^.\n]{0,120}\banswer would be[^.\n]*", re.IGNORECASE)
_PICKING = re.compile(r"\b(?:pick|choose|select|go with|correct|matches|corresponds)\b|选")
_MAX_MARKERS = 20
_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf|boxed)|</answer>.*|</s>|[*{}$`]|\\[()\[\] ]", re.DOTALL)
_BULLET = re.compile(r"^(?:[-=>#•—→⇒]{1,4} |[✅✔👉]\ufe0f? ?)+")
_QUOTED_LETTER = re.compile(r"""(?<!\w)[\[<"'“‘「_]{1,2}([A-Z])[\]>"'”’」_]{1,2}(?!\w)""")
_LEAD = re.compile(r"(?:#### )?[\s:]*(?:(?:the )?(?:option|choice|letter)\s+|选项\s*)?", re.IGNORECASE)
# With re.ASCII, a letter beside Chinese or Korean text is a word of its own.
_LETTER = r"\(?\b([A-Z])\b\)?"
_LIST = re.compile(
    rf"{_LETTER}(?:[^.\n]{{0,80}}\b(?:or|and|maybe)\b|\. Or|\s*[,/&;|]|\s|(?=\())\s*(?:option )?{_LETTER}"
    r"(?:\W*$|[.,)]| or\b| [A-Z]\b|[^\x00-\x7f])",
    re.ASCII,
)
_OPERATOR = r"\s*(?:[=+/^_<>\u2248]|\\(?:approx|cdot|times|propto|ll|gg|[lg]eq?|sim|cup|cap|in)\b)"
# "A" and "I" before a word are English, and a letter before an operator is a variable.
_OPENING_LETTER = re.compile(
    rf"[(\[]([A-Za-z])[)\]]|(?!.{_OPERATOR}|. is (?:wrong|incorrect))"
    r"(?:([A-Za-z])(?=[.):,]|\s*$)|([A-Z])(?=[^\x00-\x7f])|([B-HJ-Z])(?=\s)"
    r"|([AI])(?=\s+(?:[^a-z\s]|(?:because|since|as|is)\s)))"
)
_ITEM = re.compile(r"(?:\W*(?=.[.):]\s)|\s*[-•] (?=.\W*$))([A-Z])")
_NAMED = re.compile(
    r"(?<!\w)\(([A-Z])\)|(?:\b[Oo]ption |选项? ?)([A-Z])\b|\b([A-Z])(?= is (?:the )?(?:correct|right))", re.ASCII
)
# At the end of a formula or after a number, a letter is a variable or a unit.
_CLOSING_LETTER = re.compile(r"(?:^|(?<![\\\w])[^\W\d]{2,20}[ :]|[.,:>\u2192] |[\u3040-\ud7ff] ?)([A-Z])\W*$")
_ONLY_LETTERS = re.compile(r"(?:[A-Z\s,;/&().]|\bor\b|\band\b)++")
_DENIAL = re.compile(r"\b(?:not|eliminate|rule out|anything but|nicht|pas|no es)\b|n't\b|不|错误")


def final_choice(response: str, options: Sequence[str]) -> str:
    """The letter in the last box or after the last marker such as "Answer:", or else in the last or first line."""
    text = plain_text(reply_of(response))
    options = [plain_text(option) for option in options]
    if found := boxes(text):
        end = found[-1].end
        with suppress(NoAnswerError):
            if later := _after_marker(_RESTATEMENT, text[end:], options):
                return later
        boxed = last_boxes(text, found)
        if letter := _chosen_letter(boxed, options):
            return letter
        if _ONLY_LETTERS.fullmatch(_STYLE.sub("", boxed)):
            raise _no_choice(boxed)
        text = text[: found[-1].start] + text[end:]  # The box holds a formula or a step of the working.
    if first := _ANSWER_MARKER.search(text):
        text = text[: first.end()] + _COUNTERFACTUAL.sub("", text[first.end() :])
    if letter := _after_marker(_ANSWER_MARKER, text, options):
        return letter
    lines = _lines(on_one_line(text))
    if found and not _PICKING.search(lines[-1]):
        raise _no_choice(lines[-1])
    if not _is_a_listing(lines[-2:]) and (letter := _chosen_letter(lines[-1], options)):
        return letter
    opens_with_it = re.match(r"\W*[A-Z](?:[.):]|\W*$)", lines[0]) and not any(map(_ITEM.match, lines[1:]))
    if opens_with_it and (letter := _chosen_letter(lines[0], options)):
        return letter
    raise _no_choice(lines[-1])


def _after_marker(marker: re.Pattern[str], text: str, options: Sequence[str]) -> str | None:
    """The letter after the last marker, or None without a marker. Raises if what follows it is not one option."""
    if tags := answer_tags(text):
        text = f"{text[: tags[-1].start]}<answer>{last_boxes(text, tags)}</answer>{text[tags[-1].end :]}"
    text = on_one_line(text)
    for end in reversed(list(tail(_MAX_MARKERS, marker_ends(marker, text)))):
        lines = _lines(text[end:].lstrip(": *"))
        if not _is_a_listing(lines[:2]):
            if letter := _chosen_letter(lines[0], options):
                return letter
            raise _no_choice(lines[0])
    return None


def _no_choice(statement: str) -> NoAnswerError:
    return NoAnswerError(SEVERAL if _LIST.search(_STYLE.sub("", statement)) else "it chooses no option")


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()] or [""]


def _is_a_listing(lines: list[str]) -> bool:
    """Whether these lines list several options, and so choose none."""
    return len({item[1] for item in map(_ITEM.match, lines) if item}) > 1


def _chosen_letter(statement: str, options: Sequence[str]) -> str | None:
    """The one option that a statement chooses, by its letter or by its text."""
    text = _LEAD.sub("", _STYLE.sub("", statement).strip(), count=1)
    letters = list(ascii_uppercase[: len(options) or 10])
    by_letter = dict(zip(letters, options, strict=False))
    own_option = by_letter.get(text[:1])
    if own_option is not None and not text[1:2].isalnum() and _bare(text[1:]) == _bare(own_option):
        return text[0]
    plain = _plain(text)
    quoted = [letter for letter, option in by_letter.items() if plain and _plain(option) == plain]
    if len(quoted) == 1 and len(plain.strip("()")) > 1:  # An option's text may open with another option's letter.
        return quoted[0]
    text = _LEAD.sub("", _BULLET.sub("", text), count=1)
    # Further on, "C" may end a sentence, but [C] is often a concentration.
    text = _QUOTED_LETTER.sub(lambda found: f" {found[1]}" if found.start() else f"({found[1]})", text).replace(
        "  ", " "
    )
    if opening := _OPENING_LETTER.match(text):
        letter = str(opening[opening.lastindex or 0]).upper()
        option_text = by_letter.get(letter, "")
        # An option may itself read "A and B".
        rest = text.replace(_STYLE.sub("", option_text).strip(" ."), "", 1) if len(option_text) > 1 else text
        if letter in letters and not _LIST.match(
            re.sub(r"[(\[]([a-j])[)\]]", lambda label: f"({label[1].upper()})", rest)
        ):
            return letter
    if len(quoted) == 1:
        return quoted[0]
    named = {letter for found in _NAMED.findall(text) for letter in found}
    named.update(_CLOSING_LETTER.findall(text))
    named &= set(letters)
    return named.pop() if len(named) == 1 and not _LIST.search(text) and not _DENIAL.search(text) else None


def _plain(text: str) -> str:
    return " ".join(_STYLE.sub("", text).lower().split()).rstrip(".")


def _bare(text: str) -> str:
    return _plain(text).strip("(-.:=/) ")
