"""A process that outlives this one just long enough to end some others. It runs even after a SIGKILL."""

import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil

_guards: list[subprocess.Popen[bytes]] = []


def end_with_this_process(processes: Iterable[psutil.Process]) -> None:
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
