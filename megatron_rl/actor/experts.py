"""A rank's experts without Transformer Engine: two grouped products, where Megatron runs an MLP module for each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn

from megatron_rl.actor.fused import swiglu
from megatron_rl.actor.transfers import to_device
from moe.architecture import Experts
from moe.products import has_grouped_kernel


class GroupedExperts(SequentialMLP):
    """Megatron's experts with a faster pass. The parameters are the same, so checkpoints see no difference."""

    def __init__(self, experts: Experts, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._biased = experts.biased
        self._activation = experts.activation
        self.linear_fc1 = _GroupedProduct()
        self.linear_fc2 = _GroupedProduct()

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, gates: Tensor) -> tuple[Tensor, None]:
        """Rows come sorted by expert. Any tensor parallelism is the dispatcher's business."""
        counts = tokens_per_expert.tolist()
        experts = self.local_experts
        gate_up, _ = self.linear_fc1(rows, counts, [expert.linear_fc1.weight for expert in experts])
        if self._biased:
            gate_up = gate_up + _for_each_row([expert.linear_fc1.bias for expert in experts], counts)
        if self._activation.is_swiglu:
            hidden = swiglu(gate_up, gates)
        else:
            hidden = (self._activation(gate_up) * gates[:, None]).to(rows.dtype)
        output, _ = self.linear_fc2(hidden, counts, [expert.linear_fc2.weight for expert in experts])
        if self._biased:
            biases = _for_each_row([expert.linear_fc2.bias for expert in experts], counts)
            output = (output + gates[:, None] * biases).to(rows.dtype)
        return output, None


class _GroupedProduct(nn.Module):
    """Stands where Transformer Engine has its grouped linear layer, so that LoRA hooks into both backends alike."""

    def forward(self, rows: Tensor, counts: list[int], weights: Sequence[Tensor]) -> tuple[Tensor, None]:
        return grouped_linear(rows, weights, counts), None


def _for_each_row(biases: Sequence[Tensor], counts: list[int]) -> Tensor:
    """Each expert's bias, once for each of its rows. Unlike that of an index, this gradient is summed in fp32."""
    return torch.cat([bias.expand(count, -1) for bias, count in zip(biases, counts, strict=True)])


def grouped_linear(rows: Tensor, weights: Sequence[Tensor] | Tensor, counts: list[int]) -> Tensor:
    """Multiply each expert's run of rows, whose length is in `counts`, by that expert's weight."""
    if len(rows) and has_grouped_kernel(rows, weights[0]):
        return by_kernel(rows, weights, counts)
    return _Looped.apply(rows, counts, *weights)


def by_kernel(rows: Tensor, weights: Sequence[Tensor] | Tensor, counts: list[int]) -> Tensor:
    """`grouped_linear`, by torch's grouped kernel."""
    [ends] = to_device(rows.device, np.cumsum(counts, dtype=np.int32))
    stacked = weights if isinstance(weights, Tensor) else torch.stack(list(weights))
    return F.grouped_mm(rows, stacked.mT, offs=ends)


class _Looped(torch.autograd.Function):
    """One product for each expert, written into its place, so nothing is split, joined or summed afterwards."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, *weights)
        ctx.counts = counts
        output = rows.new_empty(len(rows), len(weights[0]))
        for own, weight, result in zip(rows.split(counts), weights, output.split(counts), strict=True):
            torch.mm(own, weight.T, out=result)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, *weights = ctx.saved_tensors
        d_rows = torch.empty_like(rows)
        d_weights = []
        parts = (each.split(ctx.counts) for each in (rows, d_output, d_rows))
        for weight, own, d_result, d_own in zip(weights, *parts, strict=True):
            torch.mm(d_result, weight, out=d_own)
            d_weights.append(d_result.T @ own if weight.requires_grad else None)
        return d_rows, None, *d_weights
