"""How a run's ranks exchange gradients, parameters and routed tokens, where the config leaves that open."""

from typing import Any

from megatron_rl.config.model import ParallelConfig
from megatron_rl.runtime.run_spec import RunSpec

# An estimate of the size from which a collective's fixed cost is well below that of copying its rows once more.
_LEAST_BYTES_FOR_AN_EXPERT = 64 << 20


def data_parallel_options(run_spec: RunSpec, replicas: int) -> dict[str, Any]:
    """The fields of Megatron's DistributedDataParallelConfig that `model.megatron` has, with their defaults."""
    options = run_spec.config.model.megatron.for_data_parallel()
    # A CPU has no idle cores to overlap with, and an adapter has too few values to gain from it.
    options.setdefault("overlap_grad_reduce", run_spec.hardware.on_gpu and replicas > 1 and not run_spec.adapter)
    # Without the first overlap there is only one bucket, and without a sharded optimizer there is nothing to gather.
    gathers = options.get("overlap_param_gather", run_spec.hardware.on_gpu and options["overlap_grad_reduce"])
    return options | {"overlap_param_gather": gathers and run_spec.distributed_optimizer}


def dispatches_directly(run_spec: RunSpec, parallel: ParallelConfig) -> bool:
    """Whether routed rows arrive in the order of their experts, so that they need no sort. See actor/dispatcher.py."""
    model = run_spec.model.architecture
    options = run_spec.config.model.megatron
    is_stock = options.moe_token_dispatcher_type == "flex" or options.moe_shared_expert_overlap or parallel.etp > 1
    if not model.experts or is_stock or model.experts.count == parallel.ep:
        return False
    rows = run_spec.config.trainer.micro_batch_tokens * model.experts.top_k / (parallel.tp * parallel.cp)
    for_an_expert = rows * model.hidden_size * run_spec.dtype.itemsize * parallel.ep / model.experts.count
    return parallel.ep == 1 or (run_spec.hardware.on_gpu and for_an_expert >= _LEAST_BYTES_FOR_AN_EXPERT)
