"""Reads text and JSON rows as editors and shells on any system save them."""

import codecs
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
from rollout import limits
from rollout.limits import PastLimit

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20
_LONG_ROW = 1 << 20
_WHITE_SPACE = re.compile(r"[\s\ufeff]*")
_ESCAPED_BYTE = re.compile(r"[\udc80-\udcff]")
# As signed bytes, an opening bracket becomes 1, a closing one -1, and a quote 0.
_DEPTH_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")
_OTHER_BYTES = bytes(set(range(256)) - set(b'[{]}"'))
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class _Decoder(json.JSONDecoder):
    """Raises `PastLimit` for a value that is nested too deeply."""

    def decode(self, s: str, *args: Any) -> Any:
        # A cell that pandas wrote has single quotes, whose strings `_Brackets` does not know.
        if len(s) > _LONG_ROW and not re.match("""[^"']*+'""", s):
            brackets = _Brackets()
            for at in range(0, len(s), _CHUNK):
                if brackets.all_close_in(s[at : at + _CHUNK]):
                    break
        return super().decode(s, *args)

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        try:
            value, end = super().raw_decode(s, idx)
        except RecursionError:
            raise PastLimit(limits.TOO_DEEP) from None
        if s.count("[", idx, end) + s.count("{", idx, end) > limits.MAX_NESTING:
            limits.require_shallow(value)
        return value, end


def _integer(digits: str) -> int:
    """Contest tests hold integers with more digits than `int` takes as text."""
    if len(digits) < 4000:
        return int(digits)
    if len(digits) > limits.MAX_DIGITS:
        raise PastLimit(limits.TOO_MANY_DIGITS)
    return int(Decimal(digits))


JSON = _Decoder(parse_int=_integer)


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
    line = 1
    for chunk in codecs.iterdecode(iter(lambda: raw.read(_CHUNK), b""), "utf-8", "surrogateescape"):
        if bad := _ESCAPED_BYTE.search(chunk):
            return f", line {line + chunk.count('\n', 0, bad.start())}"
        line += chunk.count("\n")
    return ""


def read_text(path: Path, limit: int | None = None) -> str:
    """The whole text of a file. One of more than `limit` characters is refused."""
    with open_text(path) as text:
        content = text.read(-1 if limit is None else limit + 1)
    if limit is not None and len(content) > limit:
        raise InputError(f"{path} has more than {limit:,} characters, which is the limit")
    return content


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
                yield self._read_row(f"{self.path}, line {self._line}")
                self._consume(",")  # Lines that were cut out of an array keep their commas.
            return
        row = 0
        while not self._consume("]"):
            row += 1
            yield self._read_row(f"{self.path}, row {row}")
            if not self._consume(",") and self._peek() != "]":
                raise self._invalid(f"no comma or closing bracket after row {row}")
        if self._peek():
            raise self._invalid("more follows the array")

    def _read_row(self, place: str) -> tuple[str, Any]:
        try:
            return place, self._read_value()
        except PastLimit as error:
            raise InputError(f"{place}: {error}") from None
        except MemoryError:
            raise InputError(f"{place}: {limits.NO_MEMORY}") from None

    def _read_value(self) -> Any:
        self._peek()
        is_whole = False
        while True:
            try:
                value, end = JSON.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault before a line's end is not for want of more text.
                if is_whole or self._buffer.find("\n", error.pos) >= 0:
                    found = self._buffer[error.pos : error.pos + 40].partition("\n")[0]
                    reason = f"{error.msg.removesuffix(' at')}, {error.pos - self._at} characters in"
                    raise self._invalid(f"{reason}, at {found!r}" if found else reason) from None
            else:
                self._advance(end)
                return value
            if len(self._buffer) - self._at < _LONG_ROW:
                is_whole = not self._read_more()
            else:
                self._read_long_row()
                is_whole = True

    def _read_long_row(self) -> None:
        """Reads on to the row's end without parsing, since parsed values can take twenty times their text's memory."""
        chunks = [self._buffer[self._at :]]
        room = limits.MAX_ROW_CHARACTERS - len(chunks[0])
        brackets = _Brackets()
        while chunks[-1] and not brackets.all_close_in(chunks[-1]):
            if room <= 0:
                raise PastLimit(limits.too_large(limits.MAX_ROW_CHARACTERS))
            chunks.append(self.text.read(min(_CHUNK, room)))
            room -= len(chunks[-1])
        self._buffer = "".join(chunks)
        self._at = 0

    def _consume(self, character: str) -> bool:
        """Steps over `character` if it comes next, and says whether it did."""
        found = self._peek() == character
        if found:
            self._at += 1
        return found

    def _peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        line = self._line
        for _ in range(limits.MAX_ROW_CHARACTERS // _CHUNK + 2):
            gap = _WHITE_SPACE.match(self._buffer, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]
        raise InputError(f"{self.path}, line {line}: {limits.too_large(limits.MAX_ROW_CHARACTERS)}, all of them blank")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self.text.read(max(_CHUNK, len(self._buffer) - self._at)):
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(more)

    def _invalid(self, reason: str) -> InputError:
        return InputError(
            f"{self.path}, line {self._line}: not valid JSON ({reason}). Write one object a line, and nothing else"
        )


@dataclass
class _Brackets:
    """Follows the brackets of a JSON value from one chunk of its text to the next.

    It refuses a value that is past a limit, many times sooner than parsing would come to that place.
    """

    _depth: int = 0
    _in_string: bool = False
    _open_escape: bytes = b""
    _open_digits: bytes = b""

    def all_close_in(self, chunk: str) -> bool:
        import numpy as np  # Loading a config needs this module, and should not wait for numpy.

        unescaped = (self._open_escape + chunk.encode(errors="replace")).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        digits = self._open_digits + unescaped.translate(_DIGITS_AS_ZEROS)
        self._open_digits = digits[len(digits.rstrip(b"0")) :][: limits.MAX_DIGITS + 1]
        for number, piece in enumerate(digits.split(b"0" * (limits.MAX_DIGITS + 1))):
            if number and not self._in_string:
                raise PastLimit(limits.TOO_MANY_DIGITS)
            steps = np.frombuffer(piece.translate(_DEPTH_STEPS, _OTHER_BYTES), np.int8)
            if not steps.size:
                continue
            in_string = np.logical_xor.accumulate(steps == 0) ^ self._in_string
            depths = np.cumsum(steps * ~in_string, dtype=np.int32) + self._depth
            has_closed = depths.min() <= 0
            if depths[: np.argmax(depths <= 0) + 1 if has_closed else None].max() > limits.MAX_NESTING:
                raise PastLimit(limits.TOO_DEEP)
            if has_closed:
                return True
            self._in_string = bool(in_string[-1])
            self._depth = int(depths[-1])
        return False
