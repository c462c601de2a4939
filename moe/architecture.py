"""The record from which the trainer and the engine both build a model."""

from dataclasses import dataclass
from typing import Literal

from moe.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    top_k: int
    width: int
    layers: frozenset[int]
    """The layers that route. The others keep a dense MLP."""
    shared_width: int = 0
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    """Whether the chosen experts' gates are rescaled to sum to 1."""
    gate_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    selection_bias: bool = False
    """Whether a per-expert bias shifts the choice of experts. It never enters the gates."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A pre-norm decoder with RMSNorm, rotary grouped-query attention and SwiGLU. Dense models have no `experts`."""

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    max_positions: int
    rope: Rope
    attention_scale: float
    tied_head: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    norm_head: bool = False
    """Whether each column of the output head is scaled to unit length across the vocabulary."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    experts: Experts | None = None

    def experts_at(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None


NORM_HEAD_EPS = 1e-7
