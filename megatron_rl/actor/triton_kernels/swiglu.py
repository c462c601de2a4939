"""SwiGLU and the product with the router's gates, as one kernel in each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


class FusedSwiGLU(torch.autograd.Function):
    """`silu(gate) * up`, times each row's entry of `scales` if there are any. It saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, scales: Tensor | None) -> Tensor:
        gate_up = gate_up.contiguous()
        scales = None if scales is None else scales.contiguous()
        ctx.save_for_backward(gate_up, scales)
        width = gate_up.shape[-1] // 2
        output = gate_up.new_empty(*gate_up.shape[:-1], width)
        swiglu_forward[(output.numel() // width,)](gate_up, scales, output, width, _BLOCK)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor | None]:
        gate_up, scales = ctx.saved_tensors
        d_gate_up = torch.empty_like(gate_up)
        d_scales = None if scales is None else torch.empty_like(scales)
        width = d_output.shape[-1]
        launch = swiglu_backward[(d_output.numel() // width,)]
        launch(gate_up, scales, d_output.contiguous(), d_gate_up, d_scales, width, _BLOCK)
        return d_gate_up, d_scales


@triton.jit
def swiglu_forward(
    gate_up: tl.tensor, scales: tl.tensor, output: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)  # A pack's routed rows can have more than 2**31 values.
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        inside = columns < width
        gate = tl.load(gate_up + 2 * row * width + columns, inside, 0.0).to(tl.float32)
        up = tl.load(gate_up + (2 * row + 1) * width + columns, inside, 0.0).to(tl.float32)
        product = gate * tl.sigmoid(gate) * up
        if scales is not None:
            product *= tl.load(scales + row).to(tl.float32)
        tl.store(output + row * width + columns, product, inside)


@triton.jit
def swiglu_backward(
    gate_up: tl.tensor,
    scales: tl.tensor,
    d_output: tl.tensor,
    d_gate_up: tl.tensor,
    d_scales: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    d_scale = tl.zeros([block], tl.float32)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        inside = columns < width
        at_gate = 2 * row * width + columns
        gate = tl.load(gate_up + at_gate, inside, 0.0).to(tl.float32)
        up = tl.load(gate_up + at_gate + width, inside, 0.0).to(tl.float32)
        d_product = tl.load(d_output + row * width + columns, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        if scales is not None:
            d_scale += d_product * silu * up
            d_product *= tl.load(scales + row).to(tl.float32)
        tl.store(d_gate_up + at_gate, d_product * up * (sigmoid + silu * (1 - sigmoid)), inside)
        tl.store(d_gate_up + at_gate + width, d_product * silu, inside)
    if scales is not None:
        tl.store(d_scales + row, tl.sum(d_scale))
