"""The commands that measure models, responses and runs: `eval`, `select`, `score` and `report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from megatron_rl.api import write_report
from megatron_rl.cli.arguments import (
    NO_MODEL,
    ConfigOption,
    load_for_files,
    load_for_selection,
    source_and_overrides,
)
from megatron_rl.config.loading import load_for_evaluation
from megatron_rl.utils.errors import TrainingError


def evaluate(
    arguments: Annotated[
        list[str], typer.Argument(help="An optional config, run folder or checkpoint, then key=value overrides.")
    ],
) -> None:
    """Evaluate a run's checkpoint, or the model in model.path, on the prompts of data.eval."""
    resolved = load_for_evaluation(*source_and_overrides(arguments))
    from megatron_rl.trainer import job

    job.train(resolved)  # With trainer.val_only set, it only evaluates.


def select(
    arguments: Annotated[
        list[str], typer.Argument(help="The candidates (run folders, checkpoints or models), then key=value overrides.")
    ],
    config: ConfigOption = None,
    output: Annotated[Path | None, typer.Option(help="Write the chosen model to this new folder.")] = None,
) -> None:
    """Choose the checkpoint to start RL from, by its entropy on data.train and its accuracy on data.eval."""
    resolved = load_for_selection(arguments, config)
    from megatron_rl.trainer.evaluation.standalone import select_standalone
    from megatron_rl.trainer.job import with_workers
    from moe.writer import require_vacant

    target = output and output.expanduser()
    if target:
        require_vacant(target)
    with_workers(resolved, lambda session: select_standalone(resolved, session.workers, session.signals, target))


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
    """Write a self-contained HTML report with curves, expert loads and sample responses. Several runs are overlaid."""
    page = write_report(runs, output or (runs[0] if len(runs) == 1 else Path()))
    typer.echo(f"Wrote {page}")
