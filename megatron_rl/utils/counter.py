"""Shows on standard error how many rows a command has done, when it cannot know how many there will be."""

import sys
import threading
import time
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from megatron_rl.utils.console import PlainConsole

BAR_AFTER_SECONDS = 2.0
LINE_EVERY_SECONDS = 10.0


class ProgressCounter:
    """A live bar in a terminal, and a line now and then in a log. A quick job shows nothing."""

    def __init__(self, what: str) -> None:
        """`what` follows the count, as in "12 rows scored"."""
        self._what = what
        self._console = PlainConsole(sys.stderr, soft_wrap=True)
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.completed:,} {task.description}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            # Results are printed above the bar if they share its terminal. Otherwise they must stay where they go.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task(what, total=None)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._show, name="progress", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._thread.join()

    def advance(self) -> None:
        self._bar.advance(self._task)

    def _show(self) -> None:
        if self._console.is_interactive:
            if not self._closed.wait(BAR_AFTER_SECONDS):
                with self._bar:
                    self._closed.wait()
            return
        began = time.monotonic()
        while not self._closed.wait(LINE_EVERY_SECONDS):
            [task] = self._bar.tasks
            elapsed = timedelta(seconds=round(time.monotonic() - began))
            self._console.print(f"{task.completed:,} {self._what} in {elapsed}")
