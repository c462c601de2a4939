"""`megatron-rl plan`."""

import json
from typing import Annotated

import typer

from megatron_rl.cli.arguments import NO_DATA, ConfigArgument, Overrides
from megatron_rl.config import load_config
from megatron_rl.runtime.devices import DEVICES, USUAL_GPU, Device, find_device
from megatron_rl.tools.plan.printing import describe
from megatron_rl.utils.errors import ConfigError


def plan(
    config: ConfigArgument,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="All of the job's.", show_default="the cluster's")] = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="Their kind, or cpu for ranks that share this machine.", show_default="cluster.gpu, or H100"),
    ] = None,
    memory: Annotated[float | None, typer.Option(min=0.1, help="One GPU's GiB.", show_default="its kind's")] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="A response's mean tokens.", show_default="the most")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print all figures as JSON, by stage.")] = False,
) -> None:
    """Work out a run's memory, the layouts that fit and a step's cost, from the model's config alone.

    It exits with 1 when the run does not fit.
    """
    resolved = load_config(config, overrides or [], NO_DATA)
    gpu = gpu or resolved.cluster.gpu or USUAL_GPU
    gpus = gpus or (resolved.launcher.workers if gpu.lower() == "cpu" else None)
    device = _device(gpu, memory, gpus or 1)
    from megatron_rl.tools.plan.plan import plans_of
    from megatron_rl.tools.plan.shapes import open_shape
    from megatron_rl.trainer.inputs import as_trained

    model = as_trained(resolved, open_shape(resolved.model.path))
    plans = {name: each.figures() for name, each in plans_of(resolved, model, device, gpus, length).items()}
    if as_json:
        typer.echo(json.dumps(plans, indent=1))
    else:
        typer.echo(f"{resolved.model.path} on {device.name}, with {device.gib:g} GiB")
        for name, figures in plans.items():
            if resolved.stages:
                typer.echo(f"\nStage {name}")
            typer.echo("\n".join(describe(figures)))
    if not all(figures["fits"] for figures in plans.values()):
        raise typer.Exit(1)


def _device(name: str, gib: float | None, ranks: int) -> Device:
    if name.lower() == "cpu":
        import psutil

        return Device("cpu", gib or round(psutil.virtual_memory().total / 2**30 / ranks, 1), 0)
    if not (device := find_device(name) or (Device(name, gib, 0) if gib else None)):
        raise ConfigError(f"the GPU {name} is none of {', '.join(each.name for each in DEVICES)}. Give its --memory")
    return device._replace(gib=gib or device.gib)
