"""Megatron's data-parallel wrapper and optimizer, with the gradient's norm known before it is applied."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from megatron_rl.actor.compat import cuda_tensor_types
from megatron_rl.actor.host_adamw import MOMENTS, HostAdamW, Master
from megatron_rl.runtime.run_spec import RunSpec

_CLIP_EPS = 1e-6


def wrap_data_parallel(stages: Sequence[GPTModel], run_spec: RunSpec) -> list[DistributedDataParallel]:
    config = stages[0].config
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=run_spec.distributed_optimizer,
        **run_spec.config.model.megatron.for_data_parallel(),
    )
    wrapped = [DistributedDataParallel(config, ddp_config, stage) for stage in stages]
    config.finalize_model_grads_func = _sum_gradients
    if ddp_config.overlap_grad_reduce:
        pauses = [stage.no_sync for stage in wrapped]
        config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
    return wrapped


def _sum_gradients(stages: list[DistributedDataParallel], num_tokens: torch.Tensor, **kwargs: Any) -> None:
    """Without a token count Megatron divides by nothing. Our loss is already weighted."""
    finalize_model_grads(stages, None, **kwargs)


class OptimizerShard(NamedTuple):
    """What this rank's optimizer keeps of one parameter: flat tensors that start at its element `first`."""

    first: int
    tensors: dict[str, torch.Tensor]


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
        with cuda_tensor_types():
            self._megatron = get_megatron_optimizer(config, stages)
        self._stages = stages
        self._clip = settings.clip_grad
        self._norm = 0.0
        self._moments = MOMENTS if settings.name == "adamw" else ()
        self._parts = [part for part in self._megatron.chained_optimizers if part.optimizer is not None]
        for group in self._megatron.param_groups:
            # Megatron leaves this to its scheduler. wd_mult is 0 for norms and biases.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            if "fused" in group:
                group["fused"] = True
        self._on_host: HostAdamW | None = None
        if settings.offload:
            self._on_host = HostAdamW([master for part in self._parts for master in self._masters(part)], settings)

    def gradients(self) -> Iterator[torch.Tensor]:
        """The buffers that each update fills anew."""
        for stage in self._stages:
            yield from (buffer.grad_data for buffer in [*stage.buffers, *stage.expert_parallel_buffers])

    def state(self) -> Iterator[torch.Tensor]:
        """Master weights and moments, unless they live on the host. In fp32 the masters are the model's own weights."""
        for part in [] if self._on_host else self._parts:
            yield from (weight for group in part.optimizer.param_groups for weight in group["params"])
            values = (value for state in part.optimizer.state.values() for value in state.values())
            yield from (value for value in values if isinstance(value, torch.Tensor))

    def shares(self) -> dict[torch.Tensor, OptimizerShard]:
        """By parameter. Before the first update, this creates the moments."""
        if self._on_host:
            masters = (master for part in self._parts for master in self._masters(part))
            return {each.parameter: OptimizerShard(each.first, self._on_host.state[each.parameter]) for each in masters}
        found = {}
        for part in self._parts:
            for parameter, master, first in self._masters(part):
                state = part.optimizer.state[master]
                state.update({name: torch.zeros_like(master) for name in self._moments if name not in state})
                if self._moments and isinstance(part.optimizer, torch.optim.AdamW):
                    state.setdefault("step", torch.zeros((), device=master.device))
                tensors = {"weights": master, **{name: state[name] for name in self._moments}}
                found[parameter] = OptimizerShard(
                    first, {name: each.detach().view(-1) for name, each in tensors.items()}
                )
        return found

    def forget(self) -> None:
        for share in self.shares().values():
            for name in self._moments:
                share.tensors[name].zero_()
        self.set_update_count(0)

    def set_update_count(self, updates: int) -> None:
        """For Adam's bias correction. torch counts for each parameter, and NVIDIA's optimizers for each group."""
        if self._on_host:
            self._on_host.updates = updates
            return
        for part in self._parts if self._moments else []:
            if isinstance(part.optimizer, torch.optim.AdamW):
                for state in part.optimizer.state.values():
                    state["step"].fill_(updates)
            else:
                for group in part.optimizer.param_groups:
                    group["step"] = updates

    def _masters(self, part: Any) -> Iterator[Master]:
        if isinstance(part, DistributedOptimizer):
            parameters = chain(*part.model_fp32_groups, *part.model_float16_groups)
            masters = chain(*part.shard_fp32_groups, *part.shard_fp32_from_float16_groups)
            for parameter, master in zip(parameters, masters, strict=True):
                yield Master(parameter, master, part._get_model_param_range_map(parameter)["param"].start)
            return
        own = {master for group in part.optimizer.param_groups for master in group["params"]}
        for parameter in (parameter for stage in self._stages for parameter in stage.parameters()):
            if (master := getattr(parameter, "main_param", parameter)) in own:
                yield Master(parameter, master, 0)

    def zero_grad(self) -> None:
        for stage in self._stages:
            stage.zero_grad_buffer()
        self._megatron.zero_grad()

    @torch.no_grad()
    def gradient_norm(self) -> float:
        """Before clipping. It is the same on all ranks."""
        self._megatron.prepare_grads()
        self._norm = float(self._megatron.get_grad_norm())
        return self._norm

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradient whose norm was last taken."""
        gradients = [p.grad for group in self._megatron.param_groups for p in group["params"] if p.grad is not None]
        if self._clip is not None and self._norm > self._clip and gradients:
            torch._foreach_mul_(gradients, self._clip / (self._norm + _CLIP_EPS))
        if self._on_host:
            self._step_on_host(self._on_host, rate)
            return
        for group in self._megatron.param_groups:
            group["lr"] = rate
        self._megatron.step_with_ready_grads()

    def _step_on_host(self, adamw: HostAdamW, rate: float) -> None:
        groups = self._megatron.param_groups
        adamw.step(rate, {master: group["weight_decay"] for group in groups for master in group["params"]})
        for stage in self._stages:
            if stage.ddp_config.use_distributed_optimizer:  # Each replica has updated only its own stretch.
                stage.start_param_sync(force_sync=True)
