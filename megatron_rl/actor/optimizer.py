"""Megatron's data-parallel wrapper and optimizer, behind a step that never applies a non-finite gradient."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from megatron_rl.actor.compat import cuda_tensor_types
from megatron_rl.blueprint import Blueprint

_CLIP_EPS = 1e-6


def wrap_data_parallel(stages: Sequence[GPTModel], blueprint: Blueprint) -> list[DistributedDataParallel]:
    config = stages[0].config
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=blueprint.distributed_optimizer,
        **blueprint.config.model.megatron.for_data_parallel(),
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


class Optimizer:
    def __init__(self, stages: list[DistributedDataParallel], blueprint: Blueprint) -> None:
        settings = blueprint.config.optimizer
        config = OptimizerConfig(
            optimizer="adam" if settings.name == "adamw" else "sgd",
            lr=settings.lr,
            min_lr=0.0,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            sgd_momentum=0.0,
            bf16=blueprint.dtype == torch.bfloat16,
            params_dtype=blueprint.dtype,
            use_distributed_optimizer=blueprint.distributed_optimizer,
        )
        with cuda_tensor_types():
            self._megatron = get_megatron_optimizer(config, stages)
        self._stages, self._clip = stages, settings.clip_grad
        for group in self._megatron.param_groups:
            # Megatron leaves these two to its scheduler. wd_mult is 0 for norms and biases.
            group.update(lr=settings.lr, weight_decay=settings.weight_decay * group["wd_mult"])
            if "fused" in group:
                group["fused"] = True

    def gradients(self) -> Iterator[torch.Tensor]:
        """The buffers that each update fills anew."""
        for stage in self._stages:
            yield from (buffer.grad_data for buffer in [*stage.buffers, *stage.expert_parallel_buffers])

    def state(self) -> Iterator[torch.Tensor]:
        """Master weights and moments. In fp32 the master weights are the model's own."""
        for part in self._megatron.chained_optimizers:
            if part.optimizer is not None:
                yield from (weight for group in part.optimizer.param_groups for weight in group["params"])
                values = (value for state in part.optimizer.state.values() for value in state.values())
                yield from (value for value in values if isinstance(value, torch.Tensor))

    def zero_grad(self) -> None:
        for stage in self._stages:
            stage.zero_grad_buffer()
        self._megatron.zero_grad()

    @torch.no_grad()
    def step(self) -> float:
        """Return the gradient's norm before clipping. It is the same on all ranks, so all skip or none does."""
        self._megatron.prepare_grads()
        norm = float(self._megatron.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        gradients = [p.grad for group in self._megatron.param_groups for p in group["params"] if p.grad is not None]
        if self._clip is not None and norm > self._clip and gradients:
            torch._foreach_mul_(gradients, self._clip / (norm + _CLIP_EPS))
        self._megatron.step_with_ready_grads()
        return norm
