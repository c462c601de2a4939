"""One inference-only decoder for every family, driven by the layer specs."""

from collections.abc import Callable
from functools import cache, cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moe import cpu_kernels
from moe.activation import Activation
from moe.architecture import Experts
from moe.dot_product import soft_capped
from moe.products import has_grouped_kernel, linear, suits_cpu_kernel
from moe.rope import Rope, Rotation
from moe.routing import choose_experts, gates_of, route_dtype
from moe.weights import Tensors
from rollout.embedded.weights import Weights
from rollout.types import Routes

type Attend = Callable[..., Tensor]
"""Takes a layer's number and its attention's inputs, and runs that layer's decode caches on them."""


class Decoder(Weights):
    """A model's weights and its forward pass. The caller owns the caches."""

    @cached_property
    def _embedding_scale(self) -> float:
        return self.model.embedding_scale_in(self.dtype)

    @cached_property
    def _frequencies(self) -> Callable[[Rope], Tensor]:
        """Each RoPE's stay on the device, since a CUDA graph cannot copy them there."""
        device = self.device
        return cache(lambda rope: rope.frequencies().to(device))

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, record: bool
    ) -> tuple[Tensor, Routes | None]:
        """The last layer's output for these tokens. With `record`, an MoE also returns their routes."""
        hidden, routes = self.forward(tokens, positions, attend)
        if not (record and self.model.experts):
            return hidden, None
        return hidden, torch.stack(routes, 1).cpu().numpy().astype(route_dtype(self.model.experts))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> tuple[Tensor, list[Tensor]]:
        """The last layer's output, and the experts that the tokens chose in each MoE layer, all on the device."""
        model = self.model
        routes = []
        rotations = cache(lambda rope: Rotation(rope, positions, self.dtype, self._frequencies(rope)))
        hidden = self.tensors[None]["embedding"][tokens].to(self.dtype) * self._embedding_scale
        for layer, spec in enumerate(model.layer_specs):
            weights = self.tensors[layer]
            normed = spec.norm(hidden, weights["input_layernorm"])
            output = spec.attention.forward(normed, weights, rotations, partial(attend, layer))
            if spec.norms_outputs:
                output = spec.norm(output, weights["self_attn_bda.norm"])
            hidden.add_(output, alpha=model.residual_scale)
            normed = spec.norm(hidden, weights["pre_mlp_layernorm"])
            if isinstance(spec.mlp, Experts):
                output, chosen = _mixture(normed, weights, spec.mlp)
                routes.append(chosen)
            else:
                output = _mlp(normed, weights, spec.mlp.activation)
            if spec.norms_outputs:
                output = spec.norm(output, weights["mlp_bda.norm"])
            hidden.add_(output, alpha=model.residual_scale)
        return hidden, routes

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = self.model.final_norm(hidden, self.tensors[None]["final_norm"])
        if self.head_scale is not None:
            hidden = (hidden * self.head_scale).to(self.dtype)
        head = self.tensors[None]["head"]
        if head.is_mkldnn:
            logits = linear(hidden, head).float()
        elif suits_cpu_kernel(hidden, head):
            logits = linear(hidden.float() if self.precision.fp32_head else hidden, head).float()
        else:
            logits = self.precision.head_logits(hidden, head)
        if self.model.logit_scale != 1:
            logits *= self.model.logit_scale
        return soft_capped(logits, self.model.logit_soft_cap)


def _mlp(hidden: Tensor, weights: Tensors, activation: Activation, module: str = "") -> Tensor:
    return linear(activation(linear(hidden, weights[module + "linear_fc1"])), weights[module + "linear_fc2"])


def _mixture(hidden: Tensor, weights: Tensors, experts: Experts) -> tuple[Tensor, Tensor]:
    """An MoE layer's output, and the experts that each token chose."""
    logits = F.linear(hidden.to(weights["router"].dtype), weights["router"], weights.get("router.bias"))
    chosen = choose_experts(logits, experts, weights.get("router.selection_bias"))
    gates = gates_of(chosen, logits, experts)
    sorted_experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(
        sorted_experts, torch.arange(experts.count, device=sorted_experts.device), right=True, out_int32=True
    )
    rows = hidden.index_select(0, order // experts.top_k)
    gates = gates.flatten()[order, None]
    gate_up = _per_expert(rows, weights, "experts.linear_fc1", ends)
    if experts.biased:
        gate_up += weights["experts.linear_fc1.bias"].view(experts.count, -1)[sorted_experts]
    by_expert = _per_expert(experts.activation(gate_up).mul_(gates), weights, "experts.linear_fc2", ends)
    if experts.biased:
        by_expert += gates * weights["experts.linear_fc2.bias"].view(experts.count, -1)[sorted_experts]
    output = torch.empty_like(by_expert).index_copy_(0, order, by_expert).unflatten(0, chosen.shape).sum(1)
    if experts.shared_width:
        shared = _mlp(hidden, weights, experts.activation, "shared_experts.")
        if experts.shared_gate:
            shared *= linear(hidden, weights["shared_experts.gate_weight"]).sigmoid()
        output += shared
    return output, chosen


def _per_expert(rows: Tensor, weights: Tensors, name: str, ends: Tensor) -> Tensor:
    """Multiply each expert's run of rows, which stops at its entry in `ends`, by that expert's matrix."""
    stack = weights.get(name)
    if stack is not None:
        stack = stack.unflatten(0, (len(ends), -1))
        if has_grouped_kernel(rows, stack):
            return F.grouped_mm(rows, stack.mT, offs=ends)
        if suits_cpu_kernel(rows, stack, groups=len(ends)):
            return cpu_kernels.grouped_linear(rows, stack, ends).to(rows.dtype)
    runs = ((expert, run) for expert, run in enumerate(rows.tensor_split(ends.tolist()[:-1])) if len(run))
    return torch.cat([linear(run, weights[f"{name} {n}"] if stack is None else stack[n]) for n, run in runs])
