"""Progress on screen: one line for each step, above a live bar if the output is a terminal."""

import logging
from typing import Self

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from megatron_rl.algorithms.totals import Metrics
from megatron_rl.utils.console import plain_console

_FIELDS = {
    "reward/mean": ("reward {:6.3f}", "cyan"),
    "sft/epoch": ("epoch {:5.2f}", ""),
    "train/loss": ("loss {:6.3f}", "cyan"),
    "rollout/length": ("length {:5.1f}", ""),
    "train/tokens": ("tokens {:.0f}", ""),
    "train/grad_norm": ("grad {:6.3f}", ""),
    "time/step": ("{:4.1f} s", "dim"),
    "eval/accuracy": ("held-out {:.1%}", "bold green"),
}
"""The metrics in a step's line, each with its format and its style."""


class Display(logging.Handler):
    """Prints a run's progress. While its context is open, it also prints the project's log messages."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._console = plain_console(soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:<12}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting", total=steps)
        self._steps = steps
        self._loggers = [logging.getLogger(package) for package in ("megatron_rl", "rollout")]

    def __enter__(self) -> Self:
        for logger in self._loggers:
            logger.setLevel(logging.INFO)
            logger.addHandler(self)
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        for logger in self._loggers:
            logger.removeHandler(self)
        if self._console.is_interactive:
            self._bar.stop()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._console.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            self._console.print(record.getMessage())

    def begin(self, steps: int) -> None:
        """Resets the bar for a run or a stage of this many steps."""
        self._steps = steps
        self._bar.reset(self._task, total=steps)

    def show_phase(self, phase: str) -> None:
        self._bar.update(self._task, description=phase)

    def show_step(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        line = Text(f"step {step:{len(str(self._steps))}}/{self._steps}")
        for name, (template, style) in _FIELDS.items():
            # The loss is shown in supervised training only, since in RL its value says little.
            if name in metrics and (name != "train/loss" or "sft/epoch" in metrics):
                line.append("  " + template.format(metrics[name]), style)
        self._bar.update(self._task, completed=step)
        self._console.print(line)
