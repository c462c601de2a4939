"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from megatron_rl.api import write_report
from megatron_rl.utils.console import echo


def report(
    runs: Annotated[list[Path], typer.Argument(help="One or more run folders, finished or not.")],
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            help="The HTML file to write, or a folder for report.html.",
            show_default="the run's folder; for several runs, the current folder",
        ),
    ] = None,
) -> None:
    """Write an HTML page with a run's warnings, its curves and samples to search. Several runs are compared."""
    page = write_report(runs, output or (runs[0] if len(runs) == 1 else Path()))
    echo(f"Wrote {page}")
