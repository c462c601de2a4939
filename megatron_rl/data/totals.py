"""Leaves out the rows of a table that are no problems: totals at its end, and its header where files were joined."""

import logging
import re
from collections.abc import Iterable, Iterator

from megatron_rl.data.fields import Fields, as_text, plain_name
from megatron_rl.data.files import PlacedRow, Row
from megatron_rl.data.names import SFT_PROMPT_FIELDS
from megatron_rl.utils.errors import DataError

_log = logging.getLogger(__name__)
_PROMPT_FIELDS = (*SFT_PROMPT_FIELDS, "input", "text")
_LONGEST_CELL = 100
_TOTAL = re.compile(
    r"(?:[a-z]+ |sub-?)?total[es]?(?: [a-z]+){0,2}|sum|average|avg|mean|summe|gesamt(?:summe|ergebnis)?|итого|合计|总计"
    r"|合計|総計"
)
# These are labels only beside one of the above.
_STATISTIC = r"count|n|min(?:imum)?|max(?:imum)?|median|mode|range|variance|std?\.? ?dev|std|standard deviation"
_LABEL = re.compile(
    rf"\W{{0,3}}({_TOTAL.pattern}|{_STATISTIC})(?: \((?:\d+ )?[^\d()]{{0,40}}\)|: ?\d+ [a-z]+)?[\s:*]{{0,4}}",
    re.IGNORECASE,
)
# A number with any sign, currency, percent sign or unit, or else a formula or its error.
_FIGURE = re.compile(r"\W{0,3}\d+(?:[\s.,']\d+)*(?:[eE][-+]?\d+)?(?: [^\W\d]+)?\W{0,3}|=[A-Z]+\(.*|#\S{2,12}")
_MAY_BE_A_LABEL = re.compile(r"\W{0,3}(?:grand |sub-?)?totals?\b[^?]{0,30}", re.IGNORECASE)
_MAY_BE_TOTALS = "%s may be a totals row, and is kept. If it is one, delete it."
_HOW_TO_KEEP = "data.keep_totals_and_headers=true keeps it, which a run that has trained on it needs in order to resume"


def without_totals_and_headers(rows: Iterable[PlacedRow], prompt_fields: list[str]) -> Iterator[PlacedRow]:
    """Only the end of a file can hold its totals. Elsewhere, "Sum" may well be a prompt, so such a row is kept."""
    held: list[PlacedRow] = []
    labels: set[str] = set()
    has_total = False
    has_warned = False
    last: PlacedRow = ("", {})
    for number, (place, row) in enumerate(_without_headers(rows)):
        label = _totals_label(row, prompt_fields)
        if label and number and label not in labels:
            held.append((place, row))
            has_total = has_total or bool(_TOTAL.fullmatch(label))
        else:
            if has_total and not has_warned:
                _log.warning("%s looks like a totals row. It is kept, since more rows follow it.", held[0][0])
                has_warned = True
            yield from held
            yield place, row
            last = (place, row)
            held = []
            has_total = False
        labels.add(label)
    if any(isinstance(cell, str) and _MAY_BE_A_LABEL.fullmatch(cell) for cell in last[1].values()):
        _log.warning(_MAY_BE_TOTALS, last[0])
    for place, row in held:
        if has_total:
            _log.warning("%s is a totals row, and is left out. %s.", place, _HOW_TO_KEEP)
        else:
            _log.warning(_MAY_BE_TOTALS, place)
            yield place, row


def _without_headers(rows: Iterable[PlacedRow]) -> Iterator[PlacedRow]:
    places = []
    columns: set[str] = set()
    for place, row in rows:
        if len(row) > len(columns):
            columns = set(map(plain_name, row))
        names = _names_in(row, columns)
        if not names:
            yield place, row
        elif all(cell == column for column, cell in names.items()):
            places.append(place)
        else:
            raise DataError(
                f"{place} repeats the header with its columns in another order, so the rows below it would be misread. "
                f"Save them as a file of their own. If it is no header, {_HOW_TO_KEEP}"
            )
    if places:
        others = f" So are {len(places) - 1} more." if len(places) > 1 else ""
        _log.warning("%s repeats the header, and is left out.%s %s.", places[0], others, _HOW_TO_KEEP)


def _names_in(row: Row, columns: set[str]) -> dict[str, str]:
    """The name that each column holds, if the row is a header. One of its names may be new."""
    filled = {name: cell for name, cell in row.items() if cell is not None}
    if not all(isinstance(cell, str) and len(cell) <= _LONGEST_CELL for cell in filled.values()):
        return {}
    # Each of the joined files may have had a byte-order mark, which also hides its first cell's quotes.
    cells = {plain_name(name): plain_name(cell.strip('\ufeff" ')) for name, cell in filled.items()}
    names = {column: cell for column, cell in cells.items() if cell in columns}
    return names if len(set(names.values())) >= max(2, len(cells) - 1) else {}


def _totals_label(row: Row, prompt_fields: list[str]) -> str:
    """The label, such as "total", of a row that has no other prompt and otherwise only numbers. For other rows, ""."""
    labels = []
    has_figures = False
    for value in row.values():
        if isinstance(value, list | dict) or len(text := as_text(value)) > _LONGEST_CELL:
            return ""
        if _FIGURE.fullmatch(text.strip()):
            has_figures = True
        elif label := _LABEL.fullmatch(text.strip()):
            labels.append(label)
        elif text.strip():
            return ""
    if len(labels) != 1 or not has_figures:
        return ""
    fields = Fields(row)
    prompts = {fields.text(name).strip() for name in (*prompt_fields, *_PROMPT_FIELDS) if fields.has(name)}
    return labels[0][1].lower() if prompts and prompts <= {"", labels[0][0]} else ""
