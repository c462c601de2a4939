"""The JSON file and the lines on the terminal."""

import platform
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from .context import write_json
from .runner import Result

_PACKAGES = (
    "flash-attn-4",
    "hypothesis",
    "megatron-core",
    "megatron-rl",
    "nvidia-cublas",
    "nvidia-cudnn-cu13",
    "nvidia-nccl-cu13",
    "pytest",
    "ray",
    "sglang",
    "sglang-kernel",
    "torch",
    "torch-memory-saver",
    "transformer-engine",
    "transformers",
    "triton",
    "trl",
)


class Report:
    """The file is rewritten after every check, so it is there however the script ends."""

    def __init__(self, path: Path, names: list[str], overrides: list[str]) -> None:
        self._path = path
        self._overrides = overrides
        self._date = datetime.now(UTC).isoformat(timespec="seconds")
        self._start = time.monotonic()
        self._results = {name: Result("interrupted", error="it did not run to its end") for name in names}
        self._left_out: dict[str, str] = {}
        self.versions = {"python": platform.python_version()} | {package: _version(package) for package in _PACKAGES}
        self.machine: dict[str, Any] = {
            "system": platform.platform(),
            "cores": psutil.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
        }
        self._write()

    @property
    def unsuccessful(self) -> list[str]:
        return [name for name, result in self._results.items() if result.status not in ("passed", "left out")]

    def add(self, name: str, result: Result) -> None:
        self._results[name] = result
        self._left_out |= {f"{name}: {part}": reason for part, reason in result.left_out.items()}
        self._write()
        cause = (result.error or "").partition("\n")[0]
        _show(f"{result.status:11} {name:18} {result.seconds:6.1f} s  {cause}".rstrip())

    def leave_out(self, name: str, reason: str) -> None:
        """`name` is a check's, or that of a library which the checks would use."""
        if name in self._results:
            self._results[name] = Result("left out")
        self._left_out[name] = reason
        self._write()

    def finish(self) -> None:
        self._write()
        for name, reason in self._left_out.items():
            _show(f"{'left out':11} {name} ({reason})")
        outcome = f"Not passed: {', '.join(self.unsuccessful)}" if self.unsuccessful else "No check failed"
        device = self.machine.get("device", "unknown")
        _show(f"{outcome}. The device was: {device}. The results are in {self._path}")

    def _write(self) -> None:
        content = {
            "passed": not self.unsuccessful,
            "date": self._date,
            "seconds": round(time.monotonic() - self._start, 1),
            "machine": self.machine,
            "versions": self.versions,
            "overrides": self._overrides,
            "left_out": self._left_out,
            "checks": {name: asdict(result) for name, result in self._results.items()},
        }
        write_json(self._path, content)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _show(line: str) -> None:
    with suppress(OSError):  # The checks go on when the terminal or the pipe has closed.
        print(line, flush=True)
