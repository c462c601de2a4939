"""Checksums, and writes that a crash cannot leave half done."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from moe.writer import flush_to_disk

type Manifest = dict[str, tuple[int, int]]
"""Each file's size and CRC-32, by its path in the checkpoint."""

_BLOCK_BYTES = 1 << 22


def manifest_of(folder: Path, files: Iterable[Path]) -> Manifest:
    return {path.relative_to(folder).as_posix(): (path.stat().st_size, _checksum(path)) for path in files}


def find_damage(folder: Path, manifest: Mapping[str, tuple[int, int]]) -> list[str]:
    found = []
    for name, (size, checksum) in manifest.items():
        try:
            if (actual := (folder / name).stat().st_size) != size:
                found.append(f"{name} has {actual} bytes, not {size}")
            elif _checksum(folder / name) != checksum:
                found.append(f"{name} fails its checksum")
        except OSError as error:
            found.append(f"{name} cannot be read: {error.strerror}")
    return found


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`path` holds either what it did, or all that was written."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            yield file
        flush_to_disk(draft)
        draft.replace(path)
        flush_to_disk(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
