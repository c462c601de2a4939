"""The `score` command, which grades responses that a file already holds."""

import sys
from contextlib import closing
from typing import Annotated

import typer

from megatron_rl.cli.arguments import NO_MODEL, ConfigOption, load_for_files
from megatron_rl.utils.escapes import json_line


def score(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE KEY=VALUE",
            help="Files whose rows each have a response, such as saved rollouts, then key=value overrides.",
        ),
    ],
    reward: Annotated[
        str | None, typer.Option(help="The reward to grade with, as in reward.name.", show_default="auto")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Grade the response in each row of a file, and print its reward and the reason as one line of JSON."""
    resolved = load_for_files(arguments, config, {"reward": {"name": reward}} if reward else {})
    from megatron_rl.tools import score as scoring
    from megatron_rl.utils.counter import ProgressCounter

    has_model = resolved.model.path != NO_MODEL
    with (
        ProgressCounter("rows graded") as counter,
        closing(scoring.score(resolved, has_model, counter.advance)) as rows,
    ):
        for problem, result in rows:
            line = {
                "reward": result.total,
                "parts": result.parts,
                "place": problem.place,
                "answer": problem.answer,
                "extracted": result.extracted,
                "reason": result.reason,
            }
            optional = {"metrics": result.metrics, "details": result.details, "error": result.error}
            line |= {name: value for name, value in optional.items() if value}
            sys.stdout.write(json_line(line))
            sys.stdout.flush()
