"""A run's JSON Lines files. Every row has a step, so that a resumed run can cut the files back to its checkpoint."""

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
NAMES = ("metrics", "routers", "guard", "sample-groups", "warnings")

type Listener = Callable[[Mapping[str, Any]], object]
"""A callback that gets each row of metrics once it is recorded."""


def require_run(folder: Path) -> Path:
    """Returns the absolute path of a run folder, or raises InputError if it is not one."""
    folder = folder.expanduser().absolute()
    if (folder / "metrics.jsonl").is_file() or all((folder / name).is_file() for name in ("config.yaml", ".lock")):
        return folder
    if folder.is_dir():
        reason = "has no metrics.jsonl"
    elif folder.exists():
        reason = "is a file"
    else:
        reason = "does not exist"
    if nested := min(folder.glob("*/metrics.jsonl"), default=None):
        reason += f". It holds runs, such as {nested.parent}"
    raise InputError(f"{folder} is no run folder: it {reason}")


class Records:
    """Reads and appends to a run folder's `NAME.jsonl`, for each name in NAMES."""

    def __init__(self, folder: Path) -> None:
        self.paths = {name: folder / f"{name}.jsonl" for name in NAMES}
        self._pending = dict.fromkeys(NAMES, b"")

    def add(self, name: str, row: Mapping[str, Any]) -> None:
        """Appends a row. If the disk is full, the row waits in memory until a later write succeeds."""
        already_warned = any(self._pending.values())
        line = json.dumps({key: _finite_or_none(value) for key, value in row.items()})
        self._pending[name] += line.encode() + b"\n"
        try:
            self._write_pending()
        except OSError as error:
            if not already_warned:
                _log.warning("Cannot write to %s: %s. Its rows wait in memory.", self.paths[name], error.strerror)

    def flush(self) -> None:
        self._write_pending()
        flush_to_disk(*(path for path in self.paths.values() if path.exists()))

    def rows(self, name: str, most: int | None = None) -> list[dict[str, Any]]:
        """A file's readable rows. With `most`, only that many evenly spaced lines are parsed."""
        lines = self._lines(name)
        if lines and not _parse_row(lines[-1]):  # The run is still writing it.
            lines.pop()
        return [row for line in spread(lines, most or len(lines)) if (row := _parse_row(line))]

    def unreadable_lines(self, name: str) -> int:
        """Counts a file's damaged lines, except the last line, which the run may still be writing."""
        return sum(not _parse_row(line) for line in self._lines(name)[:-1])

    def last_step(self) -> int:
        return max((row["step"] for row in self.rows("metrics")), default=0)

    def cut_back(self, last_steps: Mapping[str, int], archive: Path) -> None:
        """Moves each file's rows after its last step, and any damaged line, to a file of the same name in `archive`."""
        for name, path in self.paths.items():
            kept = bytearray()
            moved = bytearray()
            for line in self._lines(name):
                row = _parse_row(line)
                if row and row["step"] <= last_steps[name]:
                    kept += line + b"\n"
                else:
                    moved += line + b"\n"
            if moved:
                archive.mkdir(parents=True, exist_ok=True)
                (archive / path.name).write_bytes(moved)
            if path.exists() and kept != path.read_bytes():
                with replacing(path) as file:
                    file.write(kept)

    def _lines(self, name: str) -> list[bytes]:
        path = self.paths[name]
        if not path.is_file():
            return []
        return [line for line in path.read_bytes().splitlines() if line.strip()]

    def _write_pending(self) -> None:
        for name, text in self._pending.items():
            if text:
                path = self.paths[name]
                size = path.stat().st_size if path.exists() else 0
                try:
                    with path.open("ab") as file:
                        file.write(text)
                except OSError:
                    os.truncate(path, size)  # Leaves no partial row behind.
                    raise
                self._pending[name] = b""


def _parse_row(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
    return None


def _finite_or_none(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON cannot hold, with None."""
    if isinstance(value, list):
        return [_finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
