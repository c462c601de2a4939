"""A model as a list of layer specs, from which the trainer, the engine and the planner all work."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from moe import cpu_kernels
from moe.activation import SWIGLU, Activation
from moe.attention import Attention
from moe.errors import ModelError
from moe.weights import Parameter, Part, Shape

NORM_HEAD_EPS = 1e-7


@dataclass(frozen=True)
class Norm:
    """An RMSNorm."""

    eps: float
    zero_centered: bool = False
    """Whether the stored weight is the scale minus 1."""

    def __call__(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if self.zero_centered:  # In bf16, adding 1 would round a small weight away.
            return F.rms_norm(hidden.float(), weight.shape, 1 + weight.float(), self.eps).to(hidden.dtype)
        is_fp32 = hidden.dtype == weight.dtype == torch.float32
        if is_fp32 and torch.is_inference_mode_enabled() and cpu_kernels.can_run(hidden.device, hidden.shape[-1]):
            return cpu_kernels.rms_norm(hidden, weight, self.eps)
        return F.rms_norm(hidden, weight.shape, weight, self.eps)


@dataclass(frozen=True)
class Mlp:
    """A dense gated MLP."""

    width: int
    activation: Activation = SWIGLU

    def parameters(self, hidden: int, module: str = "", kind: str = "dense") -> Iterator[Parameter]:
        """An expert is an MLP too: `module` begins its parameters' names, and `kind` its parts' roles."""
        gate_up = dict.fromkeys((kind + "_gate", kind + "_up"), (self.width, hidden))
        yield Parameter(module + "linear_fc1", gate_up, "rows")
        yield Parameter(module + "linear_fc2", {kind + "_down": (hidden, self.width)}, "columns")


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A router and its experts, with an optional shared expert that every token uses."""

    count: int
    top_k: int
    width: int
    activation: Activation = SWIGLU
    biased: bool = False
    """Whether the router and each expert's matrices add a bias. There is then no shared expert."""
    shared_width: int = 0
    shared_gate: bool = False
    """Whether a sigmoid gate, with one value for each token, scales the shared expert's output."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    """Whether the chosen experts' gates are rescaled to sum to 1."""
    gate_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    scored_in_group: int = 2
    """A group's score is the sum of this many of its best experts' scores."""
    selection_bias: bool = False
    """Whether a per-expert bias shifts the choice of experts. It never enters the gates."""

    def __post_init__(self) -> None:
        if self.count % self.groups or self.top_groups > self.groups:
            raise ModelError(
                f"{self.count} experts cannot form {self.groups} equal groups of which {self.top_groups} are kept"
            )
        if self.top_groups < self.groups and self.count // self.groups < self.scored_in_group:
            raise ModelError(
                "a group of experts is scored by its best two, so n_group must be at most half of num_experts"
            )
        reachable = self.count // self.groups * self.top_groups
        if self.top_k > reachable:
            raise ModelError(f"each token needs {self.top_k} experts, but can reach only {reachable}")

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        yield Parameter("router", {"router": (self.count, hidden)}, packable=False)
        if self.biased:
            yield Parameter("router.bias", {"router_logit_bias": (self.count,)})
        if self.selection_bias:
            yield Parameter("router.selection_bias", {"router_bias": (self.count,)})
        if self.shared_width:
            yield from Mlp(self.shared_width).parameters(hidden, "shared_experts.", "shared")
        if self.shared_gate:
            yield Parameter("shared_experts.gate_weight", {"shared_output_gate": (1, hidden)})
        of_expert = list(Mlp(self.width).parameters(hidden, "experts.", "expert"))
        if self.biased:
            gate_up = dict.fromkeys(("expert_gate_bias", "expert_up_bias"), (self.width,))
            of_expert.append(Parameter("experts.linear_fc1.bias", gate_up, "rows"))
            of_expert.append(Parameter("experts.linear_fc2.bias", {"expert_down_bias": (hidden,)}))
        for expert in range(self.count):
            for parameter in of_expert:
                yield parameter._replace(expert=expert)


@dataclass(frozen=True, kw_only=True)
class ExpertLayers(Experts):
    """A whole model's experts, and the numbers of the layers that have them."""

    layers: frozenset[int]


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: attention and then an MLP or experts, each behind a norm and added to the residual stream."""

    attention: Attention
    mlp: Mlp | Experts
    norm: Norm
    norms_outputs: bool = False
    """Whether each of the two outputs also passes a norm before it is added."""

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        yield Parameter("input_layernorm", {"attention_norm": (hidden,)})
        yield from self.attention.parameters(hidden)
        yield Parameter("pre_mlp_layernorm", {"mlp_norm": (hidden,)})
        yield from self.mlp.parameters(hidden)
        if self.norms_outputs:  # In Megatron, they are part of each "bias, dropout, add" step.
            yield Parameter("self_attn_bda.norm", {"attention_output_norm": (hidden,)})
            yield Parameter("mlp_bda.norm", {"mlp_output_norm": (hidden,)})


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A decoder: an embedding, its layers, a final norm and an output head."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    layer_specs: tuple[LayerSpec, ...]
    final_norm: Norm
    tied_head: bool = False
    norm_head: bool = False
    """Whether each column of the output head is scaled to unit length across the vocabulary."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @cached_property
    def suits_transformer_engine(self) -> bool:
        """Whether Transformer Engine's attention kernels can train every layer."""
        return all(spec.attention.suits_transformer_engine for spec in self.layer_specs)

    def embedding_scale_in(self, dtype: torch.dtype) -> float:
        """The embedding's scale in a model of this type. Gemma was trained with it rounded to bf16."""
        return torch.tensor(self.embedding_scale, dtype=dtype).item()

    @cached_property
    def experts(self) -> ExpertLayers | None:
        """None in a dense model. All MoE layers must be alike, because a token's routes are one array."""
        by_layer = {layer: spec.mlp for layer, spec in enumerate(self.layer_specs) if isinstance(spec.mlp, Experts)}
        if not by_layer:
            return None
        [experts] = set(by_layer.values())
        return ExpertLayers(layers=frozenset(by_layer), **vars(experts))

    def parameters(self) -> Iterator[Parameter]:
        """Every parameter of the model, from the embedding to the head."""
        hidden = self.hidden_size
        yield Parameter("embedding", {"embedding": (self.vocab_size, hidden)}, "rows", packable=False)
        for layer, spec in enumerate(self.layer_specs):
            for parameter in spec.parameters(hidden):
                yield parameter._replace(layer=layer)
        yield Parameter("final_norm", {"final_norm": (hidden,)})
        if not self.tied_head:
            yield Parameter("head", {"head": (self.vocab_size, hidden)}, "rows")

    def part_shapes(self) -> dict[Part, Shape]:
        return {part: shape for parameter in self.parameters() for part, shape in parameter.parts.items()}
