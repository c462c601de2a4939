"""Multiple-choice rows: their options, and the letter of the right one."""

import re
from string import ascii_uppercase as LETTERS

from megatron_rl.data.fields import FieldError, Fields, as_text, decoded

_LISTED = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s+(.*?)(?=\s\(?[A-Z][.):]\s|$)", re.MULTILINE)
_LABEL = re.compile(r"\(?([A-Z])[.):]\s+")


def read_choices(fields: Fields, named: str | None) -> tuple[list[str], list[str]]:
    """Returns the row's options, and its own labels for them if it has any."""
    field, value = fields.find([named] if named else ["choices", "options"])
    value = decoded(value)
    if value is None and not named:  # A column for each option.
        value = {letter: cell for letter in LETTERS[:10] if (cell := fields.text(letter, f"option_{letter}"))}
        if list(value)[:2] != ["A", "B"] or fields.text("answer", "label").strip() not in value:
            value = None
    if isinstance(value, list) and value and all(isinstance(each, dict) and "text" in each for each in value):
        value = {key: [each.get(key) for each in value] for key in ("text", "label")}
    if not value:
        return [], []
    labels = []
    if isinstance(value, dict):
        if "text" not in value:
            value = {"label": list(value), "text": list(value.values())}
        labels = [as_text(label) for label in value.get("label", [])]
        value = value["text"]
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        raise FieldError(f"{field} should be a JSON list of 2 to {len(LETTERS)} options")
    options = [as_text(option) for option in value]
    if any(isinstance(option, list | dict) for option in value):
        raise FieldError(f"{field} should hold each option as text")
    prefixes = [_LABEL.match(option) for option in options]
    if all(prefix and prefix[1] == letter for prefix, letter in zip(prefixes, LETTERS, strict=False)):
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
    """Appends the lettered options to the question."""
    listing = "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))
    return f"{question.rstrip()}\n\n{listing}\n\nEnd with the letter of the right option."


class AnswerKey:
    """Turns one file's answers into letters.

    Among the options 1, 2 and 3, the answer "2" may be an index or an option. The file's earlier rows then decide.
    """

    def __init__(self) -> None:
        self._convention: str | None = None

    def letter(self, field: str, answer: object, options: list[str], labels: list[str]) -> str:
        text = as_text(answer).strip()
        if text in labels:
            return LETTERS[labels.index(text)]
        readings = {
            "a letter": [n for n in range(len(options)) if LETTERS[n] == text.strip("().").upper()],
            "an index": [n for n in range(len(options)) if re.fullmatch(rf"{n}(\.0+)?", text)],
            "an option's text": [n for n, option in enumerate(options) if option.strip() == text],
        }
        possible = {kind: indices[0] for kind, indices in readings.items() if indices}
        if not possible:
            raise FieldError(
                f"{field} is {answer!r}, which is no letter, index from 0 or text of its {len(options)} options"
            )
        if self._convention is None and (
            len(possible) == 1 or ("an index" in possible and not isinstance(answer, str))
        ):
            self._convention = next(iter(possible))
        if self._convention and self._convention not in possible:
            raise FieldError(f"{field} is {answer!r}, but earlier rows give {self._convention}")
        if not self._convention and len(set(possible.values())) > 1:
            raise FieldError(
                f"{field} is {answer!r}, which may be {' or '.join(possible)}. Start with a row that is clear"
            )
        return LETTERS[possible[self._convention or next(iter(possible))]]
