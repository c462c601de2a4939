"""The `megatron-rl` command. Heavy imports happen inside commands, so help and config errors come at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from megatron_rl.config import dump_config, load_config
from megatron_rl.config.schema import UpcycleConfig
from megatron_rl.errors import TrainingError
from moe.errors import EngineError, InputError

_UPCYCLE = UpcycleConfig()

app = typer.Typer(
    help="Reinforcement learning for Mixture-of-Experts language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped config such as quickstart.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="key=value, such as optimizer.lr=1e-6.")] = None,
    print_config: Annotated[bool, typer.Option("--print-config", help="Print the resolved config and stop.")] = False,
) -> None:
    """Train a model, in this process or under torchrun."""
    resolved = load_config(config, overrides or [])
    if print_config:
        typer.echo(dump_config(resolved), nl=False)
        return
    from megatron_rl import training

    training.train(resolved)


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
    from moe.folder import open_model
    from moe.upcycle import plan_upcycling, write_upcycled

    dense = open_model(model)
    moe = plan_upcycling(dense, output.expanduser(), experts=experts, top_k=top_k, expert_width=expert_width)
    write_upcycled(dense, moe, seed)
    typer.echo(f"Wrote {sum(stored.size for stored in moe.table.values()):,} parameters to {output}")


def main() -> None:
    try:
        app(prog_name="megatron-rl")
    except (InputError, TrainingError, EngineError) as error:
        for line in str(error).splitlines():
            typer.echo(f"Error: {line}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
