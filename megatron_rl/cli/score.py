"""The `score` command, which grades responses that a file already holds."""

import json
from typing import Annotated

import typer

from megatron_rl.cli.arguments import (
    NO_MODEL,
    ConfigOption,
    load_for_files,
)
from megatron_rl.utils.errors import TrainingError


def score(
    arguments: Annotated[
        list[str], typer.Argument(help="Data files whose rows each have a response, then key=value overrides.")
    ],
    reward: Annotated[
        str | None, typer.Option(help="The reward to grade with, as in reward.name.", show_default="auto")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Grade the response in each row of a file, and print its reward as one line of JSON."""
    resolved = load_for_files(arguments, config, {"reward": {"name": reward}} if reward else {})
    from megatron_rl.tools import score as scoring

    all_failed = True
    for result in scoring.score(resolved, has_model=resolved.model.path != NO_MODEL):
        row = {"reward": result.total, "parts": result.parts}
        if result.error:
            row["error"] = result.error
        else:
            all_failed = False
        typer.echo(json.dumps(row))
    if all_failed:
        raise TrainingError("the graders failed on every row")
