"""Printing to the terminal."""

from functools import partial

from rich.console import Console

plain_console = partial(Console, markup=False, highlight=False, emoji=False)
"""Makes a console that prints text as it is. By default rich would take brackets in a path or a response for markup."""
