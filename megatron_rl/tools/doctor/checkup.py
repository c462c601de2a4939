"""The doctor's output. Each result is printed at once, so a check that hangs is the one after the last line."""

import time
from collections.abc import Callable
from typing import Literal

from rich.text import Text

from megatron_rl.utils import plugins
from megatron_rl.utils.console import PlainConsole
from megatron_rl.utils.errors import TrainingError
from megatron_rl.utils.escapes import printable
from moe.errors import EngineError, InputError

type Status = Literal["ok", "skip", "warn", "FAIL"]
_STYLES = {"ok": "green", "skip": "dim", "warn": "yellow", "FAIL": "bold red"}


class CheckFailed(Exception):
    """A check found something wrong."""


class Checkup:
    """Runs checks, prints their results, and remembers which ones failed."""

    def __init__(self) -> None:
        self.failed: list[str] = []
        self._console = PlainConsole(soft_wrap=True)

    def say(self, text: str) -> None:
        """Prints a heading or a remark."""
        self._console.print(text, style="bold")

    def note(self, status: Status, name: str, text: str) -> None:
        """Prints the result of one check."""
        if status == "FAIL":
            self.failed.append(name)
        indented = text.replace("\n", "\n     ")
        self._console.print(Text.assemble((f"{status:5}", _STYLES[status]), f"{name:19} ", printable(indented)))

    def fail(self, name: str, error: Exception, status: Status = "FAIL") -> None:
        """Prints the error that ended a check. An unexpected error is shown with its type and its source line."""
        is_expected = isinstance(error, CheckFailed | InputError | TrainingError | EngineError)
        self.note(status, name, str(error) if is_expected else plugins.summary(error))

    def attempt(self, name: str, check: Callable[[], str], failure_status: Status = "FAIL") -> bool:
        """Runs a check, prints its result, and returns whether it passed.

        `check` returns what it measured, or raises.
        """
        start = time.monotonic()
        try:
            result = check()
        except Exception as error:
            self.fail(name, error, failure_status)
            return False
        self.note("ok", name, f"{result} ({time.monotonic() - start:.1f} s)")
        return True
