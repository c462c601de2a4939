"""The commands that start a run or prepare for one: `train`, `submit`, `doctor` and `schema`."""

import json
from typing import Annotated

import typer

from megatron_rl.cli.arguments import (
    ConfigArgument,
    Overrides,
    check_data_early,
    load_for_doctor,
)
from megatron_rl.config import dump_config, load_config
from megatron_rl.config.json_schema import json_schema
from megatron_rl.utils.console import echo


def train(
    config: ConfigArgument,
    overrides: Overrides = None,
    print_config: Annotated[bool, typer.Option("--print-config", help="Print the resolved config and exit.")] = False,
) -> None:
    """Train a model, in this process, under torchrun or on Ray. Run the same command again to resume."""
    resolved = load_config(config, overrides or [])
    if print_config:
        typer.echo(dump_config(resolved), nl=False)
        return
    check_data_early(resolved)
    from megatron_rl.trainer import job

    job.train(resolved)


def submit(
    config: ConfigArgument,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run the checks and print the job script, without submitting it.")
    ] = False,
    doctor: Annotated[
        bool, typer.Option("--doctor", help="Submit a job that runs `megatron-rl doctor` instead of training.")
    ] = False,
) -> None:
    """Check a config, download its model, and submit the run to Slurm."""
    resolved = load_for_doctor([config, *(overrides or [])]) if doctor else load_config(config, overrides or [])
    from megatron_rl.launch import submit as slurm

    if dry_run:
        typer.echo(slurm.dry_run(resolved, doctor), nl=False)
        return
    job, script = slurm.submit(resolved, doctor)
    echo(f"Submitted job {job}. Its script is {script}, and its log will be in the same folder")


def doctor(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CONFIG KEY=VALUE", help="An optional config whose settings to check, then key=value overrides."
        ),
    ] = None,
    self_test: Annotated[
        bool, typer.Option(help="After checking versions, run a tiny model in the config's parallel layout.")
    ] = True,
) -> None:
    """Check the installation, then self-test the ranks, layers, engine, weight sync, checkpoints and sandbox."""
    resolved = load_for_doctor(arguments or [])
    from megatron_rl.tools.doctor.checks import run_checks

    run_checks(resolved, self_test)


def schema() -> None:
    """Print the JSON Schema of config files, for completion and validation in editors."""
    typer.echo(json.dumps(json_schema(), indent=1))
