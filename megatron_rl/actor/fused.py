"""Elementwise steps with their backward passes written out. Each saves only its input, and makes few temporaries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.actor import triton_kernels
from megatron_rl.actor.transfers import to_device
from moe.rope import Rope, Rotation


def swiglu(gate_up: Tensor, gates: Tensor | None = None) -> Tensor:
    """SwiGLU of the gate and up projections side by side. `gates` has the router's factor for each row."""
    if triton_kernels.runs_on(gate_up):
        from megatron_rl.actor.triton_kernels.swiglu import FusedSwiGLU

        return FusedSwiGLU.apply(gate_up, gates)
    hidden = SwiGLU.apply(gate_up)
    return hidden if gates is None else (hidden * gates[:, None]).to(hidden.dtype)


class FusedRotation(Rotation):
    """RoPE in one kernel on a GPU, where plain torch makes three passes over the heads."""

    def __init__(self, rope: Rope, positions: Tensor, dtype: torch.dtype) -> None:
        [frequencies] = to_device(positions.device, rope.frequencies().numpy())
        super().__init__(rope, positions, dtype, frequencies)

    def __call__(self, heads: Tensor) -> Tensor:
        if not triton_kernels.runs_on(heads):
            return super().__call__(heads)
        from megatron_rl.actor.triton_kernels.rope import FusedRope

        return FusedRope.apply(heads, self._cos, self._sin)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        d_input = torch.empty_like(gate_up)
        gate, up = gate_up.chunk(2, -1)
        d_gate, d_up = d_input.chunk(2, -1)
        scratch = F.silu(gate)
        torch.mul(d_output, scratch, out=d_up)
        torch.ops.aten.silu_backward.grad_input(torch.mul(d_output, up, out=scratch), gate, grad_input=d_gate)
        return d_input


class RootMeanSquare(torch.autograd.Function):
    """RMSNorm, in fp32. torch has a fused kernel for GPUs only."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = hidden.float()
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (wide * scale).mul_(weight).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = ctx.saved_tensors
        normed = hidden * scale
        wide_weight = weight.float()
        product = d_output * normed
        along = (product @ wide_weight).div_(-len(weight))[..., None]
        d_hidden = normed.mul_(along).addcmul_(d_output, wide_weight).mul_(scale)
        return d_hidden.to(hidden.dtype), product.flatten(0, -2).sum(0).to(weight.dtype), None
