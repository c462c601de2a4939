"""Multiple-choice rows: their options, and the letter of the right one."""

import re
from string import ascii_uppercase as LETTERS

from megatron_rl.data.fields import FieldError, Fields, as_text, decoded

_LISTED = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s+(.*?)(?=\s\(?[A-Z][.):]\s|$)", re.MULTILINE)
_LABEL = re.compile(r"\(?([A-Z])[.):]\s+")


def read_choices(fields: Fields, named: str | None) -> tuple[list[str], list[str]]:
    """The options, and the row's own labels for them, if it has any."""
    field, value = fields.find([named] if named else ["choices", "options"])
    value = decoded(value)
    if value is None and not named:  # A column for each option.
        value = {letter: cell for letter in LETTERS[:10] if (cell := fields.text(letter.lower()))}
        value = value if list(value)[:3] == ["A", "B", "C"] else None
    if not value:
        return [], []
    labels = []
    if isinstance(value, dict):
        pair = (value.get("label", []), value["text"]) if "text" in value else (list(value), list(value.values()))
        labels, value = [*map(as_text, pair[0])], pair[1]
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        raise FieldError(f"{field} should be a JSON list of 2 to {len(LETTERS)} options")
    options = [*map(as_text, value)]
    marks = [_LABEL.match(option) for option in options]
    if all(mark and mark[1] == letter for mark, letter in zip(marks, LETTERS, strict=False)):
        options = [_LABEL.sub("", option, count=1) for option in options]
    return options, labels


def listed_choices(prompt: str) -> list[str]:
    """The options that a prompt lists itself, as in verl's files."""
    options: list[str] = []
    for letter, text in _LISTED.findall(prompt):
        if letter == "A":
            options = [text.strip()]
        elif options and LETTERS.index(letter) == len(options):
            options.append(text.strip())
    return options if len(options) > 1 else []


def with_choices(question: str, options: list[str]) -> str:
    listing = "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))
    return f"{question.rstrip()}\n\n{listing}\n\nEnd with the letter of the right option."


class AnswerKey:
    """Turns one file's answers into letters. Among the options 1, 2 and 3, "2" may be an index or an option."""

    def __init__(self) -> None:
        self._counts_by_index: bool | None = None

    def letter(self, field: str, answer: object, options: list[str], labels: list[str]) -> str:
        text = as_text(answer).strip()
        if text in labels:
            return LETTERS[labels.index(text)]
        if (bare := text.strip("().").upper()) in list(LETTERS[: len(options)]):
            return bare
        index = int(float(text)) if re.fullmatch(r"\d\d?(\.0+)?", text) and float(text) < len(options) else None
        named = next((number for number, option in enumerate(options) if option.strip() == text), None)
        if index is None and named is None:
            raise FieldError(
                f"{field} is {answer!r}, which is no letter, index from 0 or text of its {len(options)} options"
            )
        by_index = self._counts_by_index
        if index is None or named is None:
            by_index = index is not None
            if self._counts_by_index not in (None, by_index):
                raise FieldError(f"{field} is {answer!r}, but earlier rows give {'text' if by_index else 'an index'}")
            self._counts_by_index = by_index
        elif by_index is None and index != named and isinstance(answer, str):
            raise FieldError(f"{field} is {answer!r}, which may be an index or an option's text. Give letters")
        chosen = named if by_index is False else index
        assert chosen is not None
        return LETTERS[chosen]
