"""Reads text and JSON rows as editors and shells on any system save them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, TextIO

from moe.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20
_WHITE_SPACE = re.compile(r"[\s\ufeff]*")
# Contest tests hold integers with more digits than `int` takes as text.
JSON = json.JSONDecoder(parse_int=lambda digits: int(digits if len(digits) < 4000 else Decimal(digits)))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a UTF-8, UTF-16 or UTF-32 file, gzipped or not, with any line ending."""
    try:
        with path.open("rb") as file:
            raw: Any = gzip.open(file) if file.peek(2).startswith(_GZIP_MAGIC) else file  # noqa: SIM115
            with io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as text:
                try:
                    yield text
                except UnicodeDecodeError:
                    raise InputError(f"{path}{_bad_line(raw)}: the text is not UTF-8. Save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _bad_line(raw: IO[bytes]) -> str:
    """Names the first line that is not UTF-8, for an error message."""
    if not raw.seekable():
        return ""
    raw.seek(0)
    return next((f", line {n}" for n, line in enumerate(raw, 1) if line.decode(errors="ignore").encode() != line), "")


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


def read_json_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Streams the objects of a JSON-lines file or a JSON array, each with its place for error messages."""
    with open_text(path) as text:
        for place, row in _JsonStream(text, path):
            if not isinstance(row, dict):
                raise InputError(f"{place}: expected a JSON object, found {type(row).__name__}")
            yield place, row


@dataclass
class _JsonStream:
    """Reads the values of a JSON array, or values that follow each other, a chunk of text at a time.

    ijson would refuse NaN, which Python's own `json` writes for a missing number.
    """

    text: TextIO
    path: Path
    _buffer: str = ""
    _at: int = 0
    _line: int = 1

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if not self._consume("["):
            while self._peek():
                yield f"{self.path}, line {self._line}", self._read_value()
            return
        row = 0
        while not self._consume("]"):
            if row and not self._consume(","):
                raise self._invalid(f"no comma or closing bracket after row {row}")
            row += 1
            yield f"{self.path}, row {row}", self._read_value()
        if self._peek():
            raise self._invalid("more follows the array")

    def _read_value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = JSON.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before a line's end is not for want of more text.
                if self._buffer.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self._invalid(
                        f"{error.msg.removesuffix(' at')}, {error.pos - self._at} characters in"
                    ) from None
            except RecursionError:
                raise self._invalid("nested too deeply") from None
            else:
                self._advance(end)
                return value

    def _consume(self, character: str) -> bool:
        """Steps over `character` if it comes next, and says whether it did."""
        found = self._peek() == character
        if found:
            self._at += 1
        return found

    def _peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        while True:
            gap = _WHITE_SPACE.match(self._buffer, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self.text.read(max(_CHUNK, len(self._buffer) - self._at)):
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(more)

    def _invalid(self, reason: str) -> InputError:
        return InputError(f"{self.path}, line {self._line}: not valid JSON ({reason}). Write one object a line")
