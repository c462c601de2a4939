"""A run's JSON-lines files. Each row has a step, so a resumed run can cut them back to its checkpoint."""

import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_rl.tracking.sample_groups import spread
from moe.durable import flush_to_disk, replacing
from moe.errors import InputError

_log = logging.getLogger(__name__)
NAMES = ("metrics", "routers", "guard", "sample-groups")

type Listener = Callable[[Mapping[str, Any]], object]
"""Gets each row of metrics, once it is recorded."""


def require_run(folder: Path) -> Path:
    folder = folder.expanduser().absolute()
    if (folder / "metrics.jsonl").is_file() or all((folder / name).is_file() for name in ("config.yaml", ".lock")):
        return folder
    reason = "has no metrics.jsonl" if folder.is_dir() else "is a file" if folder.exists() else "does not exist"
    inside = min(folder.glob("*/metrics.jsonl"), default=None)
    hint = f". It holds runs, such as {inside.parent}" if inside else ""
    raise InputError(f"{folder} is no run folder: it {reason}{hint}")


class Records:
    def __init__(self, folder: Path) -> None:
        self.paths = {name: folder / f"{name}.jsonl" for name in NAMES}
        self._unwritten = dict.fromkeys(NAMES, b"")

    def add(self, name: str, row: Mapping[str, Any]) -> None:
        """A row that the disk has no room for waits in memory."""
        waiting = any(self._unwritten.values())
        self._unwritten[name] += json.dumps({key: _plain(value) for key, value in row.items()}).encode() + b"\n"
        try:
            self._write()
        except OSError as error:
            if not waiting:
                _log.warning("Cannot write to %s: %s. Its rows wait in memory.", self.paths[name], error.strerror)

    def flush(self) -> None:
        self._write()
        flush_to_disk(*(path for path in self.paths.values() if path.exists()))

    def rows(self, name: str, most: int | None = None) -> list[dict[str, Any]]:
        """With `most`, that many at even distances. The others are not parsed."""
        lines = self._lines(name)
        if lines and not _row(lines[-1]):  # It is being written.
            lines.pop()
        return [*filter(None, map(_row, spread(lines, most or len(lines))))]

    def unreadable_lines(self, name: str) -> int:
        """The last is not counted, since it may be being written."""
        return sum(not _row(line) for line in self._lines(name)[:-1])

    def last_step(self) -> int:
        return max((row["step"] for row in self.rows("metrics")), default=0)

    def cut_back(self, last_steps: Mapping[str, int], archive: Path) -> None:
        """Move each file's later rows, and any line that a crash tore, to a file of the same name in `archive`."""
        for name, path in self.paths.items():
            rows = [(line, _row(line)) for line in self._lines(name)]
            lines = [(line, bool(row and row["step"] <= last_steps[name])) for line, row in rows]
            if later := b"".join(line + b"\n" for line, stays in lines if not stays):
                archive.mkdir(parents=True, exist_ok=True)
                (archive / path.name).write_bytes(later)
            whole = b"".join(line + b"\n" for line, stays in lines if stays)
            if path.exists() and whole != path.read_bytes():
                with replacing(path) as file:
                    file.write(whole)

    def _lines(self, name: str) -> list[bytes]:
        lines = self.paths[name].read_bytes().splitlines() if self.paths[name].is_file() else []
        return [line for line in lines if line.strip()]

    def _write(self) -> None:
        for name, text in self._unwritten.items():
            if text:
                path = self.paths[name]
                size = path.stat().st_size if path.exists() else 0
                try:
                    with path.open("ab") as file:
                        file.write(text)
                except OSError:
                    os.truncate(path, size)
                    raise
                self._unwritten[name] = b""


def _row(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
    return None


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, list):
        return [*map(_plain, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
