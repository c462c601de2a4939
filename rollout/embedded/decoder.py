"""One inference-only decoder for every family, driven by the architecture record."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.architecture import Architecture, Experts
from moe.precision import Precision
from moe.products import has_grouped_kernel
from moe.rope import Rotation
from moe.routing import choose_experts, gates_of, route_dtype
from rollout.embedded.weights import Weights, linear
from rollout.types import Routes

type Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(layer, queries, keys, values), each `[tokens, heads, head_dim]`, to a tensor shaped like the queries."""


class Decoder:
    def __init__(self, model: Architecture, device: torch.device, dtype: torch.dtype, precision: Precision) -> None:
        self.model = model
        self.device = device
        self.dtype = dtype
        self._precision = precision
        self.weights = Weights(model, device, dtype, precision)
        self._weights = self.weights.tensors

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, record: bool
    ) -> tuple[Tensor, Routes | None]:
        """With `record`, an MoE's routes come too."""
        model = self.model
        routes = []
        rotate = Rotation(model.rope, positions, self.dtype)
        hidden = self._weights[None]["embedding"][tokens] * model.embedding_scale
        for layer in range(model.layers):
            weights = self._weights[layer]
            heads = self._heads(self._norm(hidden, weights["attention_norm"]), weights, rotate)
            hidden.add_(linear(attend(layer, *heads).flatten(1), weights["o"]), alpha=model.residual_scale)
            normed = self._norm(hidden, weights["mlp_norm"])
            experts = model.experts_at(layer)
            if experts:
                output, chosen = _mixture(normed, weights, experts)
                routes.append(chosen)
            else:
                output = _mlp(normed, weights["dense_gate_up"], weights["dense_down"])
            hidden.add_(output, alpha=model.residual_scale)
        if not (record and model.experts):
            return hidden, None
        return hidden, torch.stack(routes, 1).cpu().numpy().astype(route_dtype(model.experts))

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = self._norm(hidden, self._weights[None]["final_norm"])
        if self.weights.head_scale is not None:
            hidden = (hidden * self.weights.head_scale).to(self.dtype)
        head = self._weights[None]["head"]
        logits = linear(hidden, head).float() if head.is_mkldnn else self._precision.head_logits(hidden, head)
        return logits if self.model.logit_scale == 1 else logits.mul_(self.model.logit_scale)

    def _heads(self, normed: Tensor, weights: Mapping[str, Tensor], rotate: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        model = self.model
        sizes = [model.heads, model.kv_heads]
        fused = linear(normed, weights["qkv"], weights.get("qkv_bias")).unflatten(-1, (-1, model.head_dim))
        turning, values = fused.split([sum(sizes), model.kv_heads], 1)
        if model.qk_norm:
            queries, keys = turning.split(sizes, 1)
            turning = torch.cat([self._norm(queries, weights["q_norm"]), self._norm(keys, weights["k_norm"])], 1)
        queries, keys = rotate(turning).split(sizes, 1)
        return queries, keys, values

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight, self.model.norm_eps)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _mlp(hidden: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return linear(_swiglu(linear(hidden, gate_up)), down)


def _mixture(hidden: Tensor, weights: Mapping[str, Tensor], experts: Experts) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden.to(weights["router"].dtype), weights["router"])
    chosen = choose_experts(logits, experts, weights.get("router_bias"))
    gates = gates_of(chosen, logits, experts)
    owners, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts.count, device=owners.device), right=True, out_int32=True)
    rows = hidden.index_select(0, order // experts.top_k)
    gates = gates.flatten()[order, None]
    activations = _swiglu(_per_expert(rows, weights, "expert_gate_up", ends)).mul_(gates)
    by_expert = _per_expert(activations, weights, "expert_down", ends)
    output = torch.empty_like(by_expert).index_copy_(0, order, by_expert).unflatten(0, chosen.shape).sum(1)
    if experts.shared_width:
        output += _mlp(hidden, weights["shared_gate_up"], weights["shared_down"])
    return output, chosen


def _per_expert(rows: Tensor, weights: Mapping[str, Tensor], name: str, ends: Tensor) -> Tensor:
    """Multiply each expert's run of rows, which stops at its entry in `ends`, by that expert's matrix."""
    stack = weights.get(name)
    if stack is not None and has_grouped_kernel(rows, stack):
        return F.grouped_mm(rows, stack.mT, offs=ends)
    runs = ((expert, run) for expert, run in enumerate(rows.tensor_split(ends.tolist()[:-1])) if len(run))
    return torch.cat([linear(run, weights[f"{name} {n}"] if stack is None else stack[n]) for n, run in runs])
