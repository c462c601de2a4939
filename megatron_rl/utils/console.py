"""Printing to the terminal."""

import logging
from typing import IO, Any

import typer
from rich.console import Console
from rich.text import Text

from megatron_rl.utils.escapes import printable


class PlainConsole(Console):
    """Prints text as text. By default rich would take brackets in a response for markup, and pass escapes on."""

    def __init__(self, file: IO[str] | None = None, soft_wrap: bool = False) -> None:
        super().__init__(file=file, soft_wrap=soft_wrap, markup=False, highlight=False, emoji=False)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


class PrintableFormatter(logging.Formatter):
    """Formats log messages for a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def echo(text: str, err: bool = False) -> None:
    """Prints a command's line for people to read. It may quote a file's name or its content."""
    typer.echo(printable(text), err=err)
