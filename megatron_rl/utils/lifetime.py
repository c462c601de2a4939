"""Ties one process's end to another's, even after a SIGKILL."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_guards: list[subprocess.Popen[bytes]] = []


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end_with_this_process(processes: Iterable[psutil.Process]) -> None:
    """Through a process that outlives this one just long enough to end them."""
    command = [sys.executable, "-m", __name__, *(str(process.pid) for process in processes)]
    nowhere = subprocess.DEVNULL
    guard = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True)
    _guards.append(guard)  # Holds its input open.


if __name__ == "__main__":
    # psutil remembers when each began, and so spares a later process that gets the same id.
    watched = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:]]
    sys.stdin.read()
    for process in watched:
        with suppress(psutil.NoSuchProcess):
            process.kill()
