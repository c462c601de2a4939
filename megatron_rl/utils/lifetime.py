"""Ties one process's end to another's, even after a SIGKILL."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil

from megatron_rl.utils.signals import children_outlast_stop_signals

_PR_SET_PDEATHSIG = 1
_guards: list[subprocess.Popen[bytes]] = []


def end_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end_with_this_process(processes: Iterable[psutil.Process]) -> None:
    """Starts a guard process that kills `processes` once this process has ended, or has called `end_guarded`."""
    command = [sys.executable, "-m", __name__, *(str(process.pid) for process in processes)]
    with children_outlast_stop_signals():  # A scheduler's SIGTERM reaches the guard too.
        guard = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
        )
    _guards.append(guard)  # The guard acts when its input closes, so the pipe must stay open.


def end_guarded() -> None:
    """Kills those processes now, and their guards end."""
    while _guards:
        _guards.pop().communicate(b".")  # Closing its input would not do, if a fork of this process shares the pipe.


if __name__ == "__main__":
    # psutil remembers when each began, and so spares a later process that gets the same id.
    watched = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:]]
    sys.stdin.buffer.read(1)
    for process in watched:
        with suppress(psutil.NoSuchProcess):
            process.kill()
