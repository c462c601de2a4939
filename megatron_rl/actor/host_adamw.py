"""AdamW with its master weights and moments in host memory, for `optimizer.offload`.

The arithmetic stays on the GPU, a slice at a time. Megatron's offloaded optimizer steps on the CPU instead, where a
node's ranks share the cores, and it also keeps a copy of the gradients there.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_rl.config.trainer import OptimizerConfig
from megatron_rl.runtime.memory import OFFLOAD_SLICE_VALUES

MOMENTS = ("exp_avg", "exp_avg_sq")
_BLOCK_VALUES = 1 << 28


class Master(NamedTuple):
    """The range of a parameter that this rank optimizes, which starts at the parameter's element `first`."""

    parameter: Tensor
    values: Tensor
    """Megatron's fp32 tensor for it, which also carries its gradient. In an fp32 model it is the parameter's own."""
    first: int

    @property
    def is_copy(self) -> bool:
        return self.values.dtype != self.parameter.dtype


class HostAdamW:
    def __init__(self, masters: Sequence[Master], settings: OptimizerConfig) -> None:
        """Take over the master weights, and empty Megatron's copies of them."""
        self._masters = masters
        self._settings = settings
        self.updates = 0
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        """Each parameter's flat `weights` and moments."""
        sizes = [master.values.numel() for master in masters for _ in _kept_on_host(master)]
        self._on_gpu = any(master.values.is_cuda for master in masters)
        tensors = _host_zeros(sizes, pinned=self._on_gpu)
        for master in masters:
            own = master.values.detach().view(-1)
            state = {"weights": own} | {name: next(tensors) for name in _kept_on_host(master)}
            if master.is_copy:
                state["weights"].copy_(own)
                own.untyped_storage().resize_(0)
            self.state[master.parameter] = state

    def step(self, rate: float, weight_decays: Mapping[Tensor, float]) -> None:
        """Update the master weights, and this rank's range of each parameter. The decays are by `Master.values`."""
        for master in self._masters:
            if master.values.grad is not None:
                gradient = master.values.grad.view(-1)
                for start in range(0, len(gradient), OFFLOAD_SLICE_VALUES):
                    window = slice(start, start + OFFLOAD_SLICE_VALUES)
                    self._step_slice(master, window, gradient[window], rate, weight_decays[master.values])
        self.updates += 1
        if self._on_gpu:
            torch.cuda.synchronize()  # A checkpoint reads the host's tensors, which the GPU may still be writing.

    def _step_slice(self, master: Master, window: slice, gradient: Tensor, rate: float, weight_decay: float) -> None:
        stored = {name: tensor[window] for name, tensor in self.state[master.parameter].items()}
        working = {name: tensor.to(gradient.device, non_blocking=True, copy=True) for name, tensor in stored.items()}
        adamw(
            params=[working["weights"]],
            grads=[gradient],
            exp_avgs=[working["exp_avg"]],
            exp_avg_sqs=[working["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[gradient.new_full((), self.updates)],
            fused=True,
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=rate,
            weight_decay=weight_decay,
            eps=self._settings.eps,
            maximize=False,
        )
        for name, tensor in stored.items():
            tensor.copy_(working[name], non_blocking=True)
        if master.is_copy:
            first = master.first + window.start
            master.parameter.detach().view(-1)[first : first + len(gradient)].copy_(working["weights"])


def _kept_on_host(master: Master) -> tuple[str, ...]:
    return ("weights", *MOMENTS) if master.is_copy else MOMENTS


def _host_zeros(sizes: Sequence[int], pinned: bool) -> Iterator[Tensor]:
    """Tensors of these sizes, cut from large blocks, since torch rounds a pinned allocation up to a power of two."""
    block = torch.empty(0)
    needed = sum(sizes)
    for size in sizes:
        if size > len(block):
            wanted = max(size, min(needed, _BLOCK_VALUES))
            block = torch.zeros(1 << (wanted - 1).bit_length() if pinned else wanted, pin_memory=pinned)
        yield block[:size]
        block = block[size:]
        needed -= size
