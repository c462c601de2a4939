"""`megatron-rl plan`."""

import json
import math
from itertools import zip_longest
from typing import Annotated

import typer

from megatron_rl.cli.arguments import NO_DATA, Overrides, Source
from megatron_rl.config import Config, load_config
from megatron_rl.config.stages import runs_of
from megatron_rl.errors import ConfigError
from megatron_rl.sizing.devices import DEVICES, Device, find_device
from megatron_rl.sizing.report import describe


def plan(
    config: Source,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="All of the job's.", show_default="the cluster's")] = None,
    gpu: Annotated[str, typer.Option(help="Their kind, or cpu for ranks that share this machine.")] = "H100",
    memory: Annotated[float | None, typer.Option(min=0.1, help="One GPU's GiB.", show_default="its kind's")] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="A response's mean tokens.", show_default="the most")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print all figures as JSON, by stage.")] = False,
) -> None:
    """Work out a run's memory, the layouts that fit and a step's cost, from the model's config alone."""
    resolved = load_config(config, overrides or [], NO_DATA)
    gpus = gpus or (resolved.launcher.workers if gpu.lower() == "cpu" else None)
    device = _device(gpu, memory, gpus or 1)
    import torch

    from megatron_rl.hardware import Hardware
    from megatron_rl.sizing.plan import Plan
    from megatron_rl.sizing.shapes import open_shape
    from moe.upcycle import plan_upcycling

    model = open_shape(resolved.model.path)
    if resolved.model.upcycle:
        model = plan_upcycling(model, resolved.trainer.output_dir, **dict(resolved.model.upcycle))
    hardware = Hardware.of(torch.device("cpu")) if device.name == "cpu" else Hardware.at_best(on_gpu=True)
    plans = {}
    for stage, run in zip_longest(resolved.stages, runs_of(resolved)):
        if not (stage and stage.selects):
            plans[stage.name if stage else "run"] = Plan(_on(run, gpus), model, device, hardware, length).figures()
    if as_json:
        typer.echo(json.dumps(plans, indent=1))
        return
    sections = (
        "\n".join([f"Stage {name}"] * bool(resolved.stages) + [*describe(each)]) for name, each in plans.items()
    )
    typer.echo(f"{resolved.model.path} on {device.name}, with {device.gib:g} GiB\n" + "\n\n".join(sections))


def _device(name: str, gib: float | None, ranks: int) -> Device:
    if name.lower() == "cpu":
        import psutil

        return Device("cpu", gib or round(psutil.virtual_memory().total / 2**30 / ranks, 1), 0)
    if not (device := find_device(name) or (Device(name, gib, 0) if gib else None)):
        raise ConfigError(f"--gpu {name} is none of {', '.join(each.name for each in DEVICES)}. Give its --memory")
    return device._replace(gib=gib or device.gib)


def _on(config: Config, gpus: int | None) -> Config:
    cluster = config.cluster
    per_node = cluster.gpus_per_node or 1
    if gpus is None:
        return config.model_copy(update={"cluster": cluster.model_copy(update={"gpus_per_node": per_node})})
    if gpus > per_node and gpus % per_node:
        raise ConfigError(f"--gpus {gpus} does not fill nodes of cluster.gpus_per_node={per_node}")
    cluster = cluster.model_copy(update={"nodes": math.ceil(gpus / per_node), "gpus_per_node": min(gpus, per_node)})
    return config.model_copy(update={"cluster": cluster, "launcher": config.launcher.model_copy(update={"workers": 1})})
