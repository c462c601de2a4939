"""The `megatron-rl` command.

Each command imports torch and other heavy libraries inside its function, so that help and config errors come at once.
"""

import io
import logging
import sys
from typing import Annotated

import typer

from megatron_rl.cli import data
from megatron_rl.cli.evaluation import evaluate, select
from megatron_rl.cli.help import ReadableHelp
from megatron_rl.cli.models import export, upcycle
from megatron_rl.cli.plan import plan
from megatron_rl.cli.report import report
from megatron_rl.cli.score import score
from megatron_rl.cli.serve import serve
from megatron_rl.cli.training import doctor, schema, submit, train
from megatron_rl.utils.console import PrintableFormatter
from megatron_rl.utils.errors import reporting_errors

app = typer.Typer(
    help="Reinforcement learning for Mixture-of-Experts language models.",
    cls=ReadableHelp,
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,
)
app.command()(train)
app.command("eval")(evaluate)
for command in (report, serve, select, score, plan, doctor, submit, schema, export, upcycle):
    app.command()(command)
app.add_typer(data.app, name="data")


@app.callback(invoke_without_command=True)
def _version(wanted: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"megatron-rl {version('megatron-rl')}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Rows and JSON may hold any script, whatever the locale is.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if logging.lastResort:  # It prints the warnings of commands that have no display.
        logging.lastResort.setFormatter(PrintableFormatter())
    with reporting_errors():
        app(prog_name="megatron-rl")
