"""Makes text from data, models and errors safe to print."""

import json
import re

# Control characters except tab and line feed, the marks that break or reorder a line, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey, so that ESC is shown as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def json_line(value: object) -> str:
    """One line of JSON in which every script can be read, and nothing acts on a terminal or breaks the line."""
    text = json.dumps(value, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda found: json.dumps(found[0])[1:-1], text) + "\n"
