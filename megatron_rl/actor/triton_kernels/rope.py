"""RoPE as one kernel in each direction. It reads the heads where they lie in the projection's output."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS_AT_ONCE = 8


class FusedRope(torch.autograd.Function):
    """Rotates `[tokens, heads, head_dim]`. `cos` and `sin` are the tables of a `Rotation`."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(d_output, cos, sin, direction=-1), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    tokens, count, head_dim = heads.shape
    output = heads.new_empty(heads.shape)
    launch = rotate[(tokens, triton.cdiv(count, _HEADS_AT_ONCE))]
    sizes = (count, head_dim, cos.shape[-1], _HEADS_AT_ONCE, triton.next_power_of_2(head_dim))
    launch(heads, cos, sin, output, *heads.stride(), direction, *sizes)
    return output


@triton.jit
def rotate(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    dim_stride: tl.tensor,
    direction: tl.constexpr,
    count: tl.constexpr,
    head_dim: tl.constexpr,
    rotated_dims: tl.constexpr,
    head_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * head_block + tl.arange(0, head_block)).to(tl.int64)[:, None]
    dim = tl.arange(0, dim_block // 2)[None, :]
    half: tl.constexpr = rotated_dims // 2
    source = heads + token * token_stride + head * head_stride
    target = output + (token * count + head) * head_dim
    inside = (head < count) & (dim < half)
    first = tl.load(source + dim * dim_stride, inside, 0.0).to(tl.float32)
    second = tl.load(source + (half + dim) * dim_stride, inside, 0.0).to(tl.float32)
    # The second half of each table has the plain sign.
    cosine = tl.load(cos + token * rotated_dims + half + dim, dim < half, 0.0).to(tl.float32)
    sine = tl.load(sin + token * rotated_dims + half + dim, dim < half, 0.0).to(tl.float32) * direction
    tl.store(target + dim, first * cosine - second * sine, inside)
    tl.store(target + half + dim, second * cosine + first * sine, inside)
    if rotated_dims < head_dim:
        rest = rotated_dims + tl.arange(0, dim_block)[None, :]
        is_rest = (head < count) & (rest < head_dim)
        tl.store(target + rest, tl.load(source + rest * dim_stride, is_rest, 0.0), is_rest)
