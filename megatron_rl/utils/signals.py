"""Signals that ask a run to save and stop. They only set a flag: a stop inside an update would tear the weights."""

import ctypes
import signal
import threading
from typing import Any, Self

from megatron_rl.utils.errors import Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopSignals:
    """Records the first stop signal that arrives while the context is entered."""

    def __init__(self) -> None:
        self.received: int | None = None

    def __enter__(self) -> Self:
        # Only the main thread may handle signals, and a script may train in another.
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raises `Stopped` if a signal has arrived."""
        if self.received:
            raise Stopped(self.received)

    def _handle(self, number: int, _: Any) -> None:
        # Slurm and torchrun repeat their signals, so only a second Ctrl-C means more than the first.
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self.received = self.received or number


def ignore_slurms_warning() -> None:
    """Slurm sends SIGUSR1 to every process, and only the driver acts on it.

    This goes through C, since an async Ray actor runs outside the main thread, where `signal.signal` is refused.
    """
    ctypes.CDLL(None).signal(int(signal.SIGUSR1), ctypes.c_void_p(int(signal.SIG_IGN)))
