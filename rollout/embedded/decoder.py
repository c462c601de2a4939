"""One inference-only decoder for every family, driven by the architecture record."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.architecture import NORM_HEAD_EPS, Architecture, Experts
from moe.precision import Precision
from moe.products import has_grouped_kernel
from moe.rope import Rotation
from moe.routing import choose_experts, gates_of, route_dtype
from moe.weights import Part, part_shapes
from rollout.types import Routes

type Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(layer, queries, keys, values), each `[tokens, heads, head_dim]`, to a tensor shaped like the queries."""

_FUSED_ROLES = {
    **dict.fromkeys("qkv", "qkv"),
    **dict.fromkeys(("q_bias", "k_bias", "v_bias"), "qkv_bias"),
    **{f"{kind}_{matrix}": f"{kind}_gate_up" for kind in ("dense", "shared", "expert") for matrix in ("gate", "up")},
}


class Decoder:
    def __init__(self, model: Architecture, device: torch.device, dtype: torch.dtype, precision: Precision) -> None:
        self.model, self.device, self.dtype, self._precision = model, device, dtype, precision
        self.slots: dict[Part, Tensor] = {}
        """Where each part lives: a view into one of the fused tensors below."""
        self._weights: dict[int | None, dict[str, Tensor]] = {}
        self._head_scale: Tensor | None = None
        self._allocate()

    def weights_changed(self) -> None:
        if self.model.norm_head:
            lengths = torch.linalg.vector_norm(self._head(), dim=0, dtype=torch.float32)
            self._head_scale = 1 / (lengths + NORM_HEAD_EPS)

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, record: bool
    ) -> tuple[Tensor, Routes | None]:
        """With `record`, an MoE's routes come too."""
        model, routes = self.model, []
        rotate = Rotation(model.rope, positions, self.dtype)
        hidden = self._weights[None]["embedding"][tokens] * model.embedding_scale
        for layer in range(model.layers):
            weights = self._weights[layer]
            heads = self._heads(self._norm(hidden, weights["attention_norm"]), weights, rotate)
            hidden.add_(F.linear(attend(layer, *heads).flatten(1), weights["o"]), alpha=model.residual_scale)
            normed, experts = self._norm(hidden, weights["mlp_norm"]), model.experts_at(layer)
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
        if self._head_scale is not None:
            hidden = (hidden * self._head_scale).to(self.dtype)
        return self._precision.head_logits(hidden, self._head()).mul_(self.model.logit_scale)

    def _heads(self, normed: Tensor, weights: Mapping[str, Tensor], rotate: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        model = self.model
        sizes = [model.heads, model.kv_heads]
        fused = F.linear(normed, weights["qkv"], weights.get("qkv_bias")).unflatten(-1, (-1, model.head_dim))
        turning, values = fused.split([sum(sizes), model.kv_heads], 1)
        if model.qk_norm:
            queries, keys = turning.split(sizes, 1)
            turning = torch.cat([self._norm(queries, weights["q_norm"]), self._norm(keys, weights["k_norm"])], 1)
        queries, keys = rotate(turning).split(sizes, 1)
        return queries, keys, values

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight, self.model.norm_eps)

    def _head(self) -> Tensor:
        return self._weights[None]["embedding" if self.model.tied_head else "head"]

    def _allocate(self) -> None:
        shapes = part_shapes(self.model)
        fused: dict[tuple[int | None, str], list[Part]] = {}
        for part in shapes:
            fused.setdefault((part.layer, _FUSED_ROLES.get(part.role, part.role)), []).append(part)
        for (layer, name), parts in fused.items():
            heights = [shapes[part][0] for part in parts]
            wide = name == "router_bias" or (name == "router" and self._precision.fp32_router)
            dtype = torch.float32 if wide else self.dtype
            tensor = torch.empty((sum(heights), *shapes[parts[0]][1:]), device=self.device, dtype=dtype)
            self.slots.update(zip(parts, tensor.split(heights), strict=True))
            if (last_expert := parts[-1].expert) is not None:
                tensor = tensor.unflatten(0, (last_expert + 1, -1))
            self._weights.setdefault(layer, {})[name] = tensor


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _mlp(hidden: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return F.linear(_swiglu(F.linear(hidden, gate_up)), down)


def _mixture(hidden: Tensor, weights: Mapping[str, Tensor], experts: Experts) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden.to(weights["router"].dtype), weights["router"])
    chosen = choose_experts(logits, experts, weights.get("router_bias"))
    gates = gates_of(chosen, logits, experts)
    owners, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts.count, device=owners.device), right=True, out_int32=True)
    activations = _swiglu(_per_expert(hidden[order // experts.top_k], weights["expert_gate_up"], ends))
    by_expert = _per_expert(activations.mul_(gates.flatten()[order, None]), weights["expert_down"], ends)
    output = torch.empty_like(by_expert).index_copy_(0, order, by_expert).unflatten(0, chosen.shape).sum(1)
    if experts.shared_width:
        output += _mlp(hidden, weights["shared_gate_up"], weights["shared_down"])
    return output, chosen


def _per_expert(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's run of rows, which stops at its entry in `ends`, by that expert's matrix."""
    if has_grouped_kernel(rows, matrices):
        return F.grouped_mm(rows, matrices.mT, offs=ends)
    output, start = rows.new_empty(len(rows), matrices.shape[1]), 0
    for expert, end in enumerate(ends.tolist()):
        if end > start:
            torch.mm(rows[start:end], matrices[expert].T, out=output[start:end])
        start = end
    return output
