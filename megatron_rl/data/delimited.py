"""Streams the rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import io
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from megatron_rl.utils.errors import DataError
from rollout import limits
from rollout.textfile import open_text

_log = logging.getLogger(__name__)
_SEPARATORS = "\t,;|"
_BLOCK = 1 << 20
_LINES_ABOVE_HEADER = 30
_MAX_ROW_CHARACTERS = 125_000_000  # Less than in other files, since the csv module takes four bytes for each.
_MAX_BLANK_ROWS = 2_000_000  # A spreadsheet may save every one of its million rows.
_DECIMAL_COMMA = re.compile(r"-?\d+(?:[.\s]\d{3})*,\d+")
# The end of one cell and the start of the next, if they are the halves of 1,000 or of (1, 2).
_HALVES = re.compile(r"(?<![\d.])\d{1,3}\0\d{3}(?!\d)|[(\[{][^()\[\]{}]*\0[^()\[\]{}]*[)\]}]")
_QUOTING = 'A cell that starts with " must end with one, and double those inside'


def read_delimited(path: Path, is_known: Callable[[str], bool]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row with its place. `is_known` says whether a name is that of a field that is read."""
    with open_text(path) as text:
        table = _Table(text, path, is_known)
        records = table.records()
        place, header = next(records, ("", []))
        names = [name.strip() for name in header]
        repeated = [name for name, count in Counter(name.lower() for name in names).items() if name and count > 1]
        if header and not any(map(is_known, names)):
            _log.warning(
                "%s is read as the header, but names no known field. If it is a title, delete it. If it is a row, put "
                "a header above it.",
                place,
            )
        if repeated:
            raise DataError(f"{place}: the header names {repeated[0]} twice")
        unnamed = [column for column, name in enumerate(names) if column and not name]  # pandas puts its index first.
        may_have_decimal_commas = table.separator != ","
        split_cells = _SplitCells(names, is_known)
        for place, cells in records:
            if any(map(str.strip, cells[len(names) :])):
                raise DataError(
                    f"{place}: {len(cells)} cells, but the header has {len(names)} ({', '.join(names):.200}). A cell "
                    "that holds the separator needs quotes"
                )
            if table.separator == ",":
                split_cells.check(place, cells)
            if may_have_decimal_commas and (cell := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
                _log.warning("%s: %s is read as written. If that is a decimal comma, make it a point.", place, cell)
                may_have_decimal_commas = False
            if filled := [column for column in unnamed if column < len(cells) and cells[column].strip()]:
                _log.warning("%s: column %d has no name in the header, and is left out.", place, filled[0] + 1)
                unnamed = []
            yield place, {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


class _SplitCells:
    """Warns once of a comma without quotes that moves the rest of a cell into the next column.

    1,250 may also be two numbers. It is taken for one only if other rows have no number in that next column.
    """

    def __init__(self, names: list[str], is_known: Callable[[str], bool]) -> None:
        self._names = names
        self._columns = [column for column, name in enumerate(names[:-1]) if is_known(name) and names[column + 1]]
        self._before_unread = {column for column in self._columns if not is_known(names[column + 1])}
        self._before_text = {each for each in self._columns if re.match("(?i)note|comment|remark", names[each + 1])}
        self._suspects: dict[int, tuple[str, str]] = {}

    def check(self, place: str, cells: list[str]) -> None:
        for column in self._columns:
            cell, following = [*cells[column : column + 2], "", ""][:2]
            if halves := _HALVES.search(f"{cell[-20:]}\0{following[:20]}"):
                self._suspects.setdefault(column, (place, halves[0].replace("\0", ",")))
                if halves[0].endswith("\x00000") or not halves[0][0].isdigit():
                    self._warn(column, place, halves[0].replace("\0", ","))
                    return
            elif column in self._before_unread and not following[:1].isdigit():
                self._before_text.add(column)
            if column in self._suspects and column in self._before_text:
                self._warn(column, *self._suspects[column])
                return

    def _warn(self, column: int, place: str, text: str) -> None:
        first, second = self._names[column : column + 2]
        _log.warning(
            "%s: %s is split between %s and %s. If it is one value, put its cell in quotes.", place, text, first, second
        )
        self._columns = []


class _Table:
    """Splits a file into records, from its header on.

    The header's line decides the separator, unless Excel's `sep=` line comes before it.
    """

    def __init__(self, text: TextIO, path: Path, is_known: Callable[[str], bool]) -> None:
        self._text = text
        self._path = path
        self._is_known = is_known
        self._start = 1
        self._characters_in_record = 0
        self.separator = "," if ".csv" in path.name.lower() else "\t"

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._start}"

    def records(self) -> Iterator[tuple[str, list[str]]]:
        """Yields the place and the cells of each record that is not blank."""
        csv.field_size_limit(sys.maxsize)
        blank_rows = 0
        try:
            blocks = self._blocks()
            head = next(blocks, [])
            lines = chain(self._from_header(head), chain.from_iterable(blocks))
            reader = csv.reader(lines, delimiter=self.separator, strict=True, skipinitialspace=self.separator == ",")
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield self._place, cells
                    blank_rows = 0
                    self._characters_in_record = 0
                elif (blank_rows := blank_rows + 1) > _MAX_BLANK_ROWS:
                    raise DataError(f"{self._place}: more than {_MAX_BLANK_ROWS:,} empty rows, which is the limit")
                self._start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{self._place}: {error}. {_QUOTING}") from None
        except MemoryError:
            raise DataError(f"{self._place}: {limits.NO_MEMORY}. {_QUOTING}") from None

    def _blocks(self) -> Iterator[list[str]]:
        """Yields lists of whole lines. They count towards the record that is being read, so that it stays bounded."""
        while block := self._text.read(_BLOCK):
            whole, newline, begun = block.rpartition("\n")
            if newline:
                self._count(len(whole) + 1)
                yield io.StringIO(whole + newline).readlines()
            if begun:
                rest = self._text.readline(_MAX_ROW_CHARACTERS + 1 - self._characters_in_record)
                self._count(len(begun) + len(rest))
                yield [begun + rest]

    def _count(self, characters: int) -> None:
        self._characters_in_record += characters
        if self._characters_in_record > _MAX_ROW_CHARACTERS:
            raise DataError(f"{self._place}: {limits.too_large(_MAX_ROW_CHARACTERS)}. {_QUOTING}")

    def _from_header(self, lines: list[str]) -> list[str]:
        """Sets the separator, and returns the file's first lines with those above the header made blank."""
        filled = [number for number, line in enumerate(lines) if line.strip()][: _LINES_ABOVE_HEADER + 1]
        separators = self.separator + _SEPARATORS
        if filled and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[filled[0]])):
            separators = declared[1]
            lines[filled.pop(0)] = "\n"
        if not filled:
            return lines
        above = self._lines_above_header([lines[number] for number in filled], separators)
        header = filled[above]
        self.separator = _separator_of(lines[header], separators)
        if titles := [number for number in filled[:above] if lines[number].strip(f'{separators}" \n')]:
            title = lines[titles[0]].strip(f"{separators} \n")
            _log.warning(
                "%s: the header is on line %d. Left out the title above it: %.80s", self._path, header + 1, title
            )
        return ["\n"] * header + lines[header:]

    def _lines_above_header(self, lines: list[str], separators: str) -> int:
        """How many lines come before the one that names known fields, or 0 if none is clearly the header."""
        widest = 0
        with_one_name = None
        for number, line in enumerate(lines):
            cells = next(csv.reader([line[:_BLOCK]], delimiter=_separator_of(line, separators), skipinitialspace=True))
            width = sum(bool(cell.strip()) for cell in cells)
            known = {cell for cell in cells if self._is_known(cell)}
            if len(known) > 1:
                return number
            # A title may hold a word such as "problem" too, and so may a row below an unusual header.
            if known and with_one_name is None:
                with_one_name = number if width > widest else 0
            # A cell with a line break may hold any text.
            if line.count('"') % 2 and (line.lstrip().startswith('"') or with_one_name is not None):
                break
            widest = max(widest, width)
        return with_one_name or 0


def _separator_of(line: str, separators: str) -> str:
    """The separator that a line has most of. csv.Sniffer would refuse a file with one column."""
    return max(separators, key=re.sub(r'"[^"]*"', "", line[:_BLOCK]).count)
