"""Signals that ask a run to save and stop. They only set a flag: a stop inside an update would tear the weights."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from megatron_rl.utils.errors import Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class StopSignals:
    """Records the first stop signal that arrives while the context is entered."""

    def __init__(self) -> None:
        self.received: int | None = None

    def __enter__(self) -> Self:
        # Only the main thread may handle signals, and a script may train in another.
        numbers = set(_SIGNALS) if threading.current_thread() is threading.main_thread() else set()
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup, the run is meant to outlast its terminal.
            numbers.discard(signal.SIGHUP)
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


@contextmanager
def children_outlast_a_hang_up() -> Iterator[None]:
    """Processes that start in this context never get SIGHUP, so they are still there while the driver saves."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_slurms_warning() -> None:
    """Slurm sends SIGUSR1 to every process, and only the driver acts on it.

    This goes through C, since an async Ray actor runs outside the main thread, where `signal.signal` is refused.
    """
    ctypes.CDLL(None).signal(int(signal.SIGUSR1), ctypes.c_void_p(int(signal.SIG_IGN)))
