"""Runs checks in processes of their own, holds them to their deadlines, and ends all that they started."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import psutil

from .catalog import Check
from .context import FINDINGS_FILE, ROOT

type Status = Literal["passed", "failed", "timed out", "interrupted", "left out"]

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)
_POLL_SECONDS = 0.25
_KILL_SECONDS = 5
_TAIL_CHARACTERS = 6000
# With these, a run would join a cluster, a torchrun job or a tracker instead of staying on this machine.
_DROPPED_VARIABLES = ("RAY_ADDRESS", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "USE_WANDB")


@dataclass
class Result:
    status: Status
    seconds: float = 0
    error: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    log_tail: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Started:
    name: str
    process: subprocess.Popen[bytes]
    folder: Path
    deadline_seconds: float
    start: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start


class Runner:
    """It takes over this process's signals and children."""

    def __init__(self, folder: Path, overrides: Sequence[str]) -> None:
        self._folder = folder
        self._overrides = overrides
        self.stop_signal: int | None = None
        # Orphans, such as the graders of a killed run, then become children of this process, which can end them.
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._note_signal)

    def run(self, deadlines: dict[Check, float], jobs: int) -> Iterator[tuple[str, Result]]:
        """Run up to `jobs` checks at once, and yield each one's name and result as it ends."""
        waiting = list(deadlines)
        running: list[_Started] = []
        try:
            while running or (waiting and not self.stop_signal):
                while waiting and len(running) < jobs and not self.stop_signal:
                    check = waiting.pop(0)
                    running.append(self._start(check, deadlines[check]))
                time.sleep(_POLL_SECONDS)
                for started in list(running):
                    if result := self._result_if_over(started):
                        running.remove(started)
                        yield started.name, result
                _reap_orphans({started.process.pid for started in running})
                if not running:
                    _end_descendants()
        finally:
            _end_descendants()

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.stop_signal = number

    def _start(self, check: Check, deadline_seconds: float) -> _Started:
        folder = self._folder / check.name
        folder.mkdir()
        command = [sys.executable, "-m", f"{__package__}.worker", check.function, str(folder), *self._overrides]
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )
        return _Started(check.name, process, folder, deadline_seconds)

    def _result_if_over(self, started: _Started) -> Result | None:
        code = started.process.poll()
        if code == 0:
            return _read_result(started, "passed", None)
        if code is not None:
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            return _read_result(started, "failed", f"its process {ending}")
        if not self.stop_signal and started.seconds < started.deadline_seconds:
            return None
        process = psutil.Process(started.process.pid)
        _kill([process, *process.children(recursive=True)])
        if self.stop_signal:
            return _read_result(started, "interrupted", f"stopped by {signal.Signals(self.stop_signal).name}")
        return _read_result(started, "timed out", f"it did not end in {started.deadline_seconds:g} s")


def _environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _DROPPED_VARIABLES}
    # Checks start in their own folders, where a relative entry would lead nowhere.
    inherited = [str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return environment | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "benchmarks"), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def _end_with_parent() -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _read_result(started: _Started, status: Status, error: str | None) -> Result:
    findings_file = started.folder / FINDINGS_FILE
    findings = json.loads(findings_file.read_text()) if findings_file.exists() else {}
    result = Result(status, round(started.seconds, 1), **findings)
    result.error = result.error or error
    # A server's log is the only place that says why it failed or what it was waiting for.
    logs = [started.folder / "log"]
    if status != "passed":
        logs += sorted(started.folder.glob("*/logs/engine-*.log"))
    for log in logs:
        if log != logs[0]:
            result.log_tail.append(f"--- {log.relative_to(started.folder)}")
        result.log_tail += log.read_text(errors="replace")[-_TAIL_CHARACTERS:].splitlines()
    return result


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _reap_orphans(checks: set[int]) -> None:
    """Until an orphan that has ended is reaped, a check that waits for it takes it to be alive."""
    for child in psutil.Process().children():
        if child.pid not in checks:
            with suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)


def _end_descendants() -> None:
    # A process that is stuck in the GPU's driver ignores even SIGKILL, so the wait has a limit.
    give_up = time.monotonic() + _KILL_SECONDS
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < give_up:
        _kill(descendants)
        psutil.wait_procs(descendants, timeout=_POLL_SECONDS)
