"""Reads text and JSON lines as editors and shells on any system save them."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark; gzipped or not; with any line ending."""
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(_GZIP_MAGIC) else raw
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON-lines file or a JSON array, each with its place for error messages."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        rows = ((f"{path}, row {number}", row) for number, row in enumerate(_parse(text, path, 1), 1))
    else:
        # Not splitlines(): JSON strings may hold U+2028 and other characters that it treats as breaks.
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        rows = ((f"{path}, line {number}", _parse(line.lstrip("\ufeff"), path, number)) for number, line in lines)
    for place, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{place}: expected a JSON object, found {type(row).__name__}")
        yield place, row


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(
            f"{place}: not valid JSON ({error.msg}, column {error.colno}). Write one object a line"
        ) from None
