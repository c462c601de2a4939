"""Megatron's data-parallel wrapper and optimizer, with the gradient's norm known before it is applied."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

from megatron_rl.actor.compat import cuda_means_cpu
from megatron_rl.actor.host_adamw import MOMENTS, HostAdamW, Master
from megatron_rl.actor.parameter_gather import ParameterGather
from megatron_rl.runtime.communication import data_parallel_options
from megatron_rl.runtime.run_spec import RunSpec

_CLIP_EPS = 1e-6


def wrap_data_parallel(stages: Sequence[GPTModel], run_spec: RunSpec) -> list[DistributedDataParallel]:
    config = stages[0].config
    replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=run_spec.distributed_optimizer,
        **data_parallel_options(run_spec, replicas),
    )
    wrapped = [DistributedDataParallel(config, ddp_config, stage) for stage in stages]
    config.finalize_model_grads_func = _sum_gradients
    if ddp_config.overlap_grad_reduce:
        pauses = [partial(_pause_reduction, stage) for stage in wrapped]
        config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
    return wrapped


def _pause_reduction(stage: DistributedDataParallel) -> AbstractContextManager[None]:
    """A pipeline that only runs forward never ends its pause, which Python would then end at a time of its choosing."""
    return stage.no_sync() if torch.is_grad_enabled() else nullcontext()


def _sum_gradients(stages: list[DistributedDataParallel], num_tokens: Tensor, **kwargs: Any) -> None:
    """Sum gradients over ranks. Our loss is already weighted, so Megatron gets no token count to divide by."""
    finalize_model_grads(stages, None, **kwargs)


class OptimizerShard(NamedTuple):
    """What this rank's optimizer keeps of one parameter: flat tensors that start at its element `first`."""

    first: int
    tensors: dict[str, Tensor]


class Optimizer:
    def __init__(self, stages: list[DistributedDataParallel], run_spec: RunSpec) -> None:
        settings = run_spec.config.optimizer
        config = OptimizerConfig(
            optimizer="adam" if settings.name == "adamw" else "sgd",
            lr=settings.lr,
            min_lr=0.0,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            sgd_momentum=0.0,
            bf16=run_spec.dtype == torch.bfloat16,
            params_dtype=run_spec.dtype,
            use_distributed_optimizer=run_spec.distributed_optimizer,
        )
        with cuda_means_cpu():
            self._megatron = get_megatron_optimizer(config, stages)
        self._stages = stages
        self._gathers = [ParameterGather(stage) for stage in stages if stage.ddp_config.overlap_param_gather]
        self._clip = settings.clip_grad
        self._norm = 0.0
        self._moments = MOMENTS if settings.name == "adamw" else ()
        chained = [each for each in self._megatron.chained_optimizers if each.optimizer is not None]
        self._masters = {each.optimizer: list(self._find_masters(each)) for each in chained}
        """The master weights of each torch optimizer that Megatron wraps."""
        for group in self._megatron.param_groups:
            # Megatron leaves this to its scheduler. wd_mult is 0 for norms and biases.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            if "fused" in group:
                group["fused"] = True
        self._on_host: HostAdamW | None = None
        if settings.offload:
            self._on_host = HostAdamW(list(chain(*self._masters.values())), settings)

    def gradients(self) -> Iterator[Tensor]:
        """The buffers that each update fills anew."""
        for stage in self._stages:
            yield from (buffer.grad_data for buffer in [*stage.buffers, *stage.expert_parallel_buffers])

    def state(self) -> Iterator[Tensor]:
        """Master weights and moments, unless they live on the host. In fp32 the masters are the model's own weights."""
        if self._on_host:
            return
        for optimizer, masters in self._masters.items():
            yield from (master.values for master in masters)
            for state in optimizer.state.values():
                yield from filter(torch.is_tensor, state.values())

    def shards(self) -> dict[Tensor, OptimizerShard]:
        """This rank's shard of each parameter's state. Before the first update, this creates the moments."""
        found = {}
        for optimizer, masters in self._masters.items():
            for parameter, master, first in masters:
                tensors = self._on_host.state[parameter] if self._on_host else self._flat_state(optimizer, master)
                found[parameter] = OptimizerShard(first, tensors)
        return found

    def _flat_state(self, optimizer: Any, master: Tensor) -> dict[str, Tensor]:
        state = optimizer.state[master]
        state.update({name: torch.zeros_like(master) for name in self._moments if name not in state})
        if isinstance(optimizer, torch.optim.AdamW):
            state.setdefault("step", torch.zeros((), device=master.device))
        return {"weights": master.detach().view(-1)} | {name: state[name].view(-1) for name in self._moments}

    def reset_state(self) -> None:
        """Zero the moments and the count of updates, as in a new optimizer."""
        for shard in self.shards().values():
            for name in self._moments:
                shard.tensors[name].zero_()
        self.set_update_count(0)

    def set_update_count(self, updates: int) -> None:
        """Set the count in Adam's bias correction. torch has one for each parameter, and NVIDIA for each group."""
        if self._on_host:
            self._on_host.updates = updates
            return
        for optimizer in self._masters:
            if isinstance(optimizer, torch.optim.AdamW):
                for state in optimizer.state.values():
                    state["step"].fill_(updates)
            elif self._moments:
                for group in optimizer.param_groups:
                    group["step"] = updates

    def _find_masters(self, wrapper: Any) -> Iterator[Master]:
        if isinstance(wrapper, DistributedOptimizer):
            parameters = chain(*wrapper.model_fp32_groups, *wrapper.model_float16_groups)
            masters = chain(*wrapper.shard_fp32_groups, *wrapper.shard_fp32_from_float16_groups)
            for parameter, master in zip(parameters, masters, strict=True):
                yield Master(parameter, master, wrapper._get_model_param_range_map(parameter)["param"].start)
            return
        own = {master for group in wrapper.optimizer.param_groups for master in group["params"]}
        for stage in self._stages:
            for parameter in stage.parameters():
                master = getattr(parameter, "main_param", parameter)
                if master in own:
                    yield Master(parameter, master, 0)

    def finish_gather(self) -> None:
        """After a step, the parameters are current only in a forward pass, or once all ranks have called this."""
        for gather in self._gathers:
            gather.finish()

    def zero_grad(self) -> None:
        for stage in self._stages:
            stage.zero_grad_buffer()
        self._megatron.zero_grad()

    @torch.no_grad()
    def gradient_norm(self) -> float:
        """The gradient's norm before clipping. It is the same on all ranks."""
        self._megatron.prepare_grads()
        self._norm = float(self._megatron.get_grad_norm())
        return self._norm

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradient whose norm was last taken."""
        self.finish_gather()  # An update may have had no pass at all.
        groups = self._megatron.param_groups
        gradients = [master.grad for group in groups for master in group["params"] if master.grad is not None]
        if self._clip is not None and self._norm > self._clip and gradients:
            torch._foreach_mul_(gradients, self._clip / (self._norm + _CLIP_EPS))
        if self._on_host:
            self._on_host.step(rate, {master: group["weight_decay"] for group in groups for master in group["params"]})
            for stage in self._stages:
                if stage.ddp_config.use_distributed_optimizer and not self._gathers:
                    stage.start_param_sync(force_sync=True)  # Each replica has updated only its own range.
        else:
            for group in groups:
                group["lr"] = rate
            self._megatron.step_with_ready_grads()
        for gather in self._gathers:
            gather.begin()
