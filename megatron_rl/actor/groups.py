"""Megatron's process groups."""

import weakref
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from megatron_rl.blueprint import Blueprint

_layouts: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
"""The layout in force, by world group."""


def divide_ranks(blueprint: Blueprint) -> None:
    """Megatron keeps its groups in globals, so a new layout ends the use of any earlier actor in the process."""
    parallel = blueprint.config.parallel
    layout = {
        "tensor_model_parallel_size": parallel.tp,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp if parallel.vpp > 1 else None,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": blueprint.expert_tensor_size,
        "distributed_timeout_minutes": parallel.timeout_seconds / 60,
    }
    # Groups are reused where they can be: a replaced one keeps its threads and sockets.
    if _layouts.get(dist.group.WORLD) != layout:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**layout)
        _layouts[dist.group.WORLD] = layout
    model_parallel_cuda_manual_seed(blueprint.config.trainer.seed)
