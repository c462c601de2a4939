"""The output head's softmax and its gradient, each in one pass over the head's product in the type that it came in.

A logit is `scale * product`, or under a soft cap `cap * tanh(scale * product / cap)`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_WARPS = 8
# Below every logit, and finite, so that a difference of two is never NaN.
_LOWEST = tl.constexpr(-1e30)


def row_sums(products: Tensor, columns: Tensor, scale: float, cap: float | None) -> Tensor:
    """`[4, rows]`: each row's peak logit, and from that peak its column's logit, sum(exp(z)) and sum(z * exp(z))."""
    rows, width = products.shape
    sums = products.new_empty(rows, 4, dtype=torch.float32)
    softmax_forward[(rows,)](products, columns, sums, float(scale), cap, width, _BLOCK, num_warps=_WARPS)
    return sums.T


def product_gradient(
    products: Tensor, columns: Tensor, by_row: Tensor, scale: float, cap: float | None, dtype: torch.dtype
) -> Tensor:
    """The gradient of the products, in this type. If they have that type too, it overwrites them.

    `by_row` is `[rows, 5]`: the log of the softmax's denominator, the entropy, and the gradients of the log-prob, of
    the entropy and of the logit in the row's column.
    """
    rows, width = products.shape
    gradient = products if products.dtype == dtype else torch.empty_like(products, dtype=dtype)
    launch = softmax_backward[(rows, triton.cdiv(width, _BLOCK))]
    launch(products, columns, by_row, gradient, float(scale), cap, width, _BLOCK, num_warps=_WARPS)
    return gradient


@triton.jit
def _logits(products: tl.tensor, scale: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    logits = products.to(tl.float32) * scale
    if cap is not None:
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)  # tanh, which triton.language lacks.
    return logits


@triton.jit
def softmax_forward(
    products: tl.tensor,
    picked_columns: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    cap: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    products += row * width
    peak = tl.full([], _LOWEST, tl.float32)
    total = tl.zeros([], tl.float32)
    moment = tl.zeros([], tl.float32)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        inside = columns < width
        logits = tl.where(inside, _logits(tl.load(products + columns, inside, 0.0), scale, cap), _LOWEST)
        new_peak = tl.maximum(peak, tl.max(logits))
        gap = peak - new_peak  # The sums so far count from the old peak.
        logits -= new_peak
        exps = tl.exp(logits)
        moment = (moment + gap * total) * tl.exp(gap) + tl.sum(exps * logits)
        total = total * tl.exp(gap) + tl.sum(exps)
        peak = new_peak
    picked = _logits(tl.load(products + tl.load(picked_columns + row)), scale, cap)
    tl.store(sums + 4 * row, peak)
    tl.store(sums + 4 * row + 1, picked - peak)
    tl.store(sums + 4 * row + 2, total)
    tl.store(sums + 4 * row + 3, moment)


@triton.jit
def softmax_backward(
    products: tl.tensor,
    picked_columns: tl.tensor,
    by_row: tl.tensor,
    gradient: tl.tensor,
    scale: tl.tensor,
    cap: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    log_total = tl.load(by_row + 5 * row)
    entropy = tl.load(by_row + 5 * row + 1)
    d_logprob = tl.load(by_row + 5 * row + 2)
    d_entropy = tl.load(by_row + 5 * row + 3)
    d_picked = tl.load(by_row + 5 * row + 4)
    logits = _logits(tl.load(products + row * width + columns, inside, 0.0), scale, cap)
    logprobs = logits - log_total
    d_logits = -tl.exp(logprobs) * (d_logprob + d_entropy * (logprobs + entropy))
    d_logits += tl.where(columns == tl.load(picked_columns + row), d_picked, 0.0)
    if cap is not None:
        d_logits *= 1 - (logits / cap) * (logits / cap)
    tl.store(gradient + row * width + columns, d_logits * scale, inside)
