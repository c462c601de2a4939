"""Starts a run's engine and its policy. launch/servers.py starts SGLang's servers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from megatron_rl.blueprint import Blueprint
from megatron_rl.hardware import Hardware, local_device, tune_allocator
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.launch.servers import open_sglang
from megatron_rl.policy import Policy
from megatron_rl.tracking.run_folder import RunFolder
from rollout.embedded import Decoder, EmbeddedEngine
from rollout.engine import Engine


@contextmanager
def policy_and_engine(
    blueprint: Blueprint, workers: WorkerGroup, folder: RunFolder, step: int
) -> Iterator[tuple[Policy, Engine]]:
    """The engine has no weights yet. `step` counts those already made."""
    if blueprint.config.rollout.engine != "sglang":
        yield Policy(blueprint, workers), embedded_engine(blueprint)
        return
    # Before the trainer: a server sizes its cache by the memory that is free when it starts.
    with closing(open_sglang(blueprint, workers, folder.logs, folder.weight_sync, step)) as engine:
        if blueprint.offload:
            engine.release_memory()
        yield Policy(blueprint, workers), engine


def embedded_engine(blueprint: Blueprint) -> EmbeddedEngine:
    """It runs in the driver, which under Ray may have other hardware than the ranks."""
    device, config, model = local_device(), blueprint.config, blueprint.model
    if device.type == "cpu":
        tune_allocator()
    dtype = Hardware.of(device).dtype(config.model.dtype) if blueprint.dtype == torch.bfloat16 else blueprint.dtype
    decoder = Decoder(model.architecture, device, dtype, blueprint.precision)
    return EmbeddedEngine(decoder, model.table, config.rollout.max_batch)
