"""Starts a run's engine and its policy. workers/servers.py starts SGLang's servers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from megatron_rl.policy.policy import Policy
from megatron_rl.runtime.hardware import Hardware, local_device, tune_allocator
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.workers.group import WorkerGroup
from megatron_rl.workers.servers import open_sglang
from rollout.embedded import Decoder, EmbeddedEngine
from rollout.engine import Engine


@contextmanager
def policy_and_engine(
    run_spec: RunSpec, workers: WorkerGroup, folder: RunFolder, step: int
) -> Iterator[tuple[Policy, Engine]]:
    """The engine has no weights yet. `step` is the last step that the run has made."""
    if run_spec.config.rollout.engine != "sglang":
        yield Policy(run_spec, workers), embedded_engine(run_spec)
        return
    # Before the trainer: a server sizes its cache by the memory that is free when it starts.
    with closing(open_sglang(run_spec, workers, folder.logs, folder.weight_sync, step, for_training=True)) as engine:
        engine.sleep()
        yield Policy(run_spec, workers), engine


def embedded_engine(run_spec: RunSpec) -> EmbeddedEngine:
    """The embedded engine runs in the driver, which under Ray may have other hardware than the ranks."""
    device = local_device()
    config = run_spec.config
    model = run_spec.model
    if device.type == "cpu":
        tune_allocator()
    dtype = Hardware.of(device).dtype(config.model.dtype) if run_spec.dtype == torch.bfloat16 else run_spec.dtype
    decoder = Decoder(model.architecture, device, dtype, run_spec.precision)
    return EmbeddedEngine(decoder, model.table, config.rollout.max_batch, rounded=run_spec.quantized)
