"""Leaves out the rows of a table that are no problems: totals at its end, and its header where files were joined."""

import logging
import re
from collections.abc import Iterable, Iterator

from megatron_rl.data.fields import as_text, plain_name
from megatron_rl.data.files import PlacedRow, Row
from megatron_rl.data.names import ANSWER_FIELDS, RESPONSE_FIELDS

_log = logging.getLogger(__name__)
_WORDS = r"(?:grand |sub[- ]?)?total[es]?|sum|average|mean|summe|gesamt(?:summe|ergebnis)?|итого|合计|总计|合計|総計"
_LABEL = re.compile(rf"\W{{0,3}}({_WORDS})(?: ?\(.{{0,40}}\))?[\s:*]{{0,4}}", re.IGNORECASE)
# A number with any sign, currency or percent sign, or else a formula or its error.
_FIGURE = re.compile(r"\W{0,3}\d+(?:[\s.,']\d+)*(?:[eE][-+]?\d+)?\W{0,3}|=[A-Z]+\(.*|#\S{2,12}")
_HOW_TO_KEEP = "data.keep_totals_and_headers=true keeps it, which a run that has trained on it needs in order to resume"


def without_totals_and_headers(rows: Iterable[PlacedRow]) -> Iterator[PlacedRow]:
    """Only the end of a file can hold its totals. Elsewhere, "Sum" may well be a prompt, so such a row is kept."""
    held: list[PlacedRow] = []
    labels: set[str] = set()
    has_warned = False
    for number, (place, row) in enumerate(_without_headers(rows)):
        label = _totals_label(row)
        if label and number and label not in labels:
            held.append((place, row))
        else:
            if held and not has_warned:
                _log.warning("%s looks like a totals row. It is kept, since more rows follow it.", held[0][0])
                has_warned = True
            yield from held
            yield place, row
            held = []
        labels.add(label)
    for place, _ in held:
        _log.warning("%s is a totals row, and is left out. %s.", place, _HOW_TO_KEEP)


def _without_headers(rows: Iterable[PlacedRow]) -> Iterator[PlacedRow]:
    places = []
    for place, row in rows:
        # Each of the joined files may have had a byte-order mark, which also hides its first cell's quotes.
        if len(row) > 1 and all(isinstance(cell, str) and cell.strip('\ufeff" ') == name for name, cell in row.items()):
            places.append(place)
        else:
            yield place, row
    if places:
        others = f" So are {len(places) - 1} more." if len(places) > 1 else ""
        _log.warning("%s repeats the header, and is left out.%s %s.", places[0], others, _HOW_TO_KEEP)


def _totals_label(row: Row) -> str:
    """The word, such as "total", of a row that holds that word and otherwise only numbers. For other rows, ""."""
    words = []
    has_figures = False
    for name, value in row.items():
        if isinstance(value, list | dict):
            return ""
        if text := as_text(value).strip():
            if (label := _LABEL.fullmatch(text)) and plain_name(name) not in (*ANSWER_FIELDS, *RESPONSE_FIELDS):
                words.append(label[1].lower())
            elif _FIGURE.fullmatch(text[:100]):
                has_figures = True
            else:
                return ""
    return words[0] if len(words) == 1 and has_figures else ""
