"""The `megatron-rl` command. Heavy imports happen inside commands, so help and config errors come at once."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from megatron_rl.api import write_report
from megatron_rl.cli import data
from megatron_rl.cli.arguments import (
    NO_MODEL,
    ConfigArgument,
    ConfigOption,
    Overrides,
    load_for_doctor,
    load_for_evaluation,
    load_for_files,
    load_for_selection,
    split_arguments,
)
from megatron_rl.cli.plan import plan
from megatron_rl.config import dump_config, load_config
from megatron_rl.config.json_schema import json_schema
from megatron_rl.config.model import UpcycleConfig
from megatron_rl.utils.errors import TrainingError, reporting_errors

_UPCYCLE = UpcycleConfig()

app = typer.Typer(
    help="Reinforcement learning for Mixture-of-Experts language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")


@app.callback(invoke_without_command=True)
def _version(wanted: Annotated[bool, typer.Option("--version", help="Print the version and stop.")] = False) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"megatron-rl {version('megatron-rl')}")
        raise typer.Exit


@app.command()
def train(
    config: ConfigArgument,
    overrides: Overrides = None,
    print_config: Annotated[bool, typer.Option("--print-config", help="Print the resolved config and stop.")] = False,
) -> None:
    """Train a model, in this process, under torchrun or on Ray. The same command resumes."""
    resolved = load_config(config, overrides or [])
    if print_config:
        typer.echo(dump_config(resolved), nl=False)
        return
    from megatron_rl.trainer import job as training

    training.train(resolved)


@app.command("eval")
def evaluate(
    arguments: Annotated[
        list[str], typer.Argument(help="A config, a run folder or a checkpoint, if any, and then key=value overrides.")
    ],
) -> None:
    """Evaluate a run's checkpoint, or model.path, on data.eval."""
    resolved = load_for_evaluation(arguments)
    from megatron_rl.trainer import job as training

    training.train(resolved)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, finished or not.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="A file or a folder.", show_default="a lone run's folder, or here"),
    ] = None,
) -> None:
    """Write one self-contained HTML page of curves, expert loads and samples, with the runs overlaid."""
    page = write_report(runs, output or (runs[0] if len(runs) == 1 else Path()))
    typer.echo(f"Wrote {page}")


@app.command()
def select(
    arguments: Annotated[
        list[str], typer.Argument(help="Run folders, checkpoints or models, and then key=value overrides.")
    ],
    config: ConfigOption = None,
    output: Annotated[Path | None, typer.Option(help="A new folder for the chosen model.")] = None,
) -> None:
    """Choose where RL starts: by entropy on the prompts of data.train, beside accuracy on data.eval."""
    resolved = load_for_selection(arguments, config)
    from megatron_rl.trainer.evaluation.standalone import select_standalone
    from megatron_rl.trainer.job import with_workers
    from moe.writer import require_vacant

    if target := output and output.expanduser():
        require_vacant(target)
    with_workers(resolved, lambda session: select_standalone(resolved, session.workers, session.signals, target))


@app.command()
def score(
    arguments: Annotated[
        list[str], typer.Argument(help="Files whose rows have a response, and then key=value overrides.")
    ],
    reward: Annotated[str | None, typer.Option(help="As in reward.name.", show_default="auto")] = None,
    config: ConfigOption = None,
) -> None:
    """Grade each row's response, and print one JSON object a row."""
    files, overrides = split_arguments(arguments)
    resolved = load_for_files(files, config, overrides, {"reward": {"name": reward}} if reward else {})
    from megatron_rl.tools import score as scoring

    all_failed = True
    for grade in scoring.score(resolved, has_model=resolved.model.path != NO_MODEL):
        typer.echo(
            json.dumps({"reward": grade.reward, "parts": grade.parts} | ({"error": grade.error} if grade.error else {}))
        )
        all_failed &= bool(grade.error)
    if all_failed:
        raise TrainingError("the graders failed on every row")


app.command()(plan)


@app.command()
def doctor(
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The config to check for, if any, and then key=value overrides.")
    ] = None,
    self_test: Annotated[bool, typer.Option(help="After the versions, run a tiny model in the layout.")] = True,
) -> None:
    """Check the installation, and then test ranks, layers, engine, sync, checkpoint and sandbox."""
    resolved = load_for_doctor(arguments or [])
    from megatron_rl.tools.doctor.checks import run_checks

    run_checks(resolved, self_test)


@app.command()
def submit(
    config: ConfigArgument,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Make the checks, and only print the script.")] = False,
    doctor: Annotated[bool, typer.Option("--doctor", help="The job runs the doctor, and trains nothing.")] = False,
) -> None:
    """Fetch the model, check the run, and submit it to Slurm."""
    resolved = load_for_doctor([config, *(overrides or [])]) if doctor else load_config(config, overrides or [])
    from megatron_rl.launch import submit as slurm

    if dry_run:
        typer.echo(slurm.dry_run(resolved, doctor), nl=False)
        return
    job, script = slurm.submit(resolved, doctor)
    typer.echo(f"Submitted job {job}. Its script is {script}, and its output goes to the same folder")


@app.command()
def schema() -> None:
    """Print a JSON Schema of config files, for editors."""
    typer.echo(json.dumps(json_schema(), indent=1))


@app.command()
def export(
    source: Annotated[Path, typer.Argument(help="A checkpoint, or a run folder for its newest one.")],
    output: Annotated[Path, typer.Argument(help="A new folder for the model.")],
    best: Annotated[bool, typer.Option("--best", help="Take the run's checkpoint with the best evaluation.")] = False,
    dtype: Annotated[Literal["bfloat16", "float32"] | None, typer.Option(show_default="the run's")] = None,
) -> None:
    """Turn a checkpoint of any parallel layout into a Hugging Face folder, on the CPU."""
    from megatron_rl.checkpoints.export import export

    typer.echo(f"Exported {export(source.expanduser(), output.expanduser(), dtype, best)} to {output}")


@app.command()
def upcycle(
    model: Annotated[str, typer.Argument(help="A dense model's folder or hub id.")],
    output: Annotated[Path, typer.Argument(help="A new folder for the MoE.")],
    experts: Annotated[int, typer.Option(min=2, help="Routed experts in each layer.")] = _UPCYCLE.experts,
    top_k: Annotated[int, typer.Option(min=2, help="Experts that each token uses.")] = _UPCYCLE.top_k,
    expert_width: Annotated[int | None, typer.Option(min=1, show_default="a quarter of the MLP's width")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the routers.")] = 0,
) -> None:
    """Turn a dense model into a Ling-lite-architecture MoE that computes the same function."""
    from moe.opening import open_model
    from moe.upcycle import plan_upcycling, write_upcycled

    dense = open_model(model)
    moe = plan_upcycling(dense, output.expanduser(), experts=experts, top_k=top_k, expert_width=expert_width)
    write_upcycled(dense, moe, seed)
    typer.echo(f"Wrote {sum(stored.size for stored in moe.table.values()):,} parameters to {output}")


def main() -> None:
    with reporting_errors():
        app(prog_name="megatron-rl")
