"""The commands that measure models: `eval` and `select`."""

from pathlib import Path
from typing import Annotated

import typer

from megatron_rl.cli.arguments import (
    ConfigOption,
    check_data_early,
    load_for_selection,
    source_and_overrides,
)
from megatron_rl.config.loading import load_for_evaluation


def evaluate(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE KEY=VALUE", help="An optional config, run folder or checkpoint, then key=value overrides."
        ),
    ],
) -> None:
    """Evaluate a run's checkpoint, or the model in model.path, on the prompts of data.eval."""
    resolved = load_for_evaluation(*source_and_overrides(arguments))
    check_data_early(resolved)
    from megatron_rl.trainer import job

    job.train(resolved)  # With trainer.val_only set, it only evaluates.


def select(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="CANDIDATE KEY=VALUE",
            help="The candidates (run folders, checkpoints or models), then key=value overrides.",
        ),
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
