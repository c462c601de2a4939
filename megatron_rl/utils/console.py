"""Printing to the terminal."""

import logging
import sys
from typing import Any, TextIO, cast

import typer
from rich.console import Console
from rich.text import Text

from megatron_rl.utils.escapes import printable
from megatron_rl.utils.log_stream import LogStream


class PlainConsole(Console):
    """Prints text as text. By default rich would take brackets in a response for markup, and pass escapes on.

    What it prints is a log, so a failure to write it is no error.
    """

    def __init__(self, stream: TextIO | None = None, soft_wrap: bool = False) -> None:
        self.stream = LogStream(stream or sys.stdout)
        super().__init__(
            file=cast(TextIO, self.stream), soft_wrap=soft_wrap, markup=False, highlight=False, emoji=False
        )

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


class PrintableFormatter(logging.Formatter):
    """Formats log messages for a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def echo(text: str, err: bool = False) -> None:
    """Prints a command's line for people to read. It may quote a file's name or its content."""
    typer.echo(printable(text), err=err)
