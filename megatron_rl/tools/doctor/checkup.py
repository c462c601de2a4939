"""Prints each finding as it comes, so that a check that hangs is the one after the last line."""

import time
from collections.abc import Callable
from typing import Literal

from rich.console import Console
from rich.text import Text

from megatron_rl.utils import plugins
from megatron_rl.utils.errors import TrainingError
from moe.errors import EngineError, InputError

type Status = Literal["ok", "skip", "warn", "FAIL"]
_STYLES = {"ok": "green", "skip": "dim", "warn": "yellow", "FAIL": "bold red"}


class Fault(Exception):
    """A check found something wrong."""


class Checkup:
    def __init__(self) -> None:
        self.failed: list[str] = []
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(text, style="bold")

    def note(self, status: Status, name: str, text: str) -> None:
        self.failed += [name] * (status == "FAIL")
        self._console.print(
            Text.assemble((f"{status:5}", _STYLES[status]), f"{name:19} ", text.replace("\n", "\n     "))
        )

    def fail(self, name: str, error: Exception, status: Status = "FAIL") -> None:
        is_ours = isinstance(error, Fault | InputError | TrainingError | EngineError)
        self.note(status, name, str(error) if is_ours else plugins.summary(error))

    def attempt(self, name: str, check: Callable[[], str], on_fault: Status = "FAIL") -> bool:
        """`check` returns what it measured, or raises."""
        start = time.monotonic()
        try:
            found = check()
        except Exception as error:
            self.fail(name, error, on_fault)
            return False
        self.note("ok", name, f"{found} ({time.monotonic() - start:.1f} s)")
        return True
