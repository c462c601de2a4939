"""Starts the embedded engine. launch/servers.py starts SGLang."""

import torch

from megatron_rl.blueprint import Blueprint
from megatron_rl.hardware import Hardware, local_device, tune_allocator
from rollout.embedded import Decoder, EmbeddedEngine


def embedded_engine(blueprint: Blueprint) -> EmbeddedEngine:
    """It runs in the driver, which under Ray may have other hardware than the ranks."""
    device, config, model = local_device(), blueprint.config, blueprint.model
    if device.type == "cpu":
        tune_allocator()
    dtype = Hardware.of(device).dtype(config.model.dtype) if blueprint.dtype == torch.bfloat16 else blueprint.dtype
    decoder = Decoder(model.architecture, device, dtype, blueprint.precision)
    return EmbeddedEngine(decoder, model.table, config.rollout.max_batch)
