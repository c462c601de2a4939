"""Megatron's process groups."""

import gc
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
    if _layouts.get(dist.group.WORLD) != layout:
        _destroy_groups()
        parallel_state.initialize_model_parallel(**layout)
        _layouts[dist.group.WORLD] = layout
    model_parallel_cuda_manual_seed(blueprint.config.trainer.seed)


def _destroy_groups() -> None:
    """Megatron only forgets most of its groups. They would keep their threads, their sockets and NCCL's buffers."""
    made = list(parallel_state._global_process_group_list or ())
    parallel_state.destroy_model_parallel()
    if not made:
        return
    while made:  # The newest first, as torch does it.
        if made[-1] in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(made[-1])
        made.pop()
    gc.collect()  # gloo's threads end only once the earlier model's modules are gone.
