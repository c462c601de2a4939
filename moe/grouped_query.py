"""Rotary grouped-query attention: its weights, its costs, and its pass in the embedded engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from moe.architecture import Norm
from moe.attention import Rotations, TrainingKernel
from moe.decode_rows import DecodeRows
from moe.dot_product import DotProduct
from moe.errors import ModelError
from moe.key_value_cache import KeyValueCache
from moe.paged_cache import PagedCache
from moe.products import linear
from moe.rope import Rope
from moe.weights import Parameter, Tensors

_FP32 = 4
_WIDEST_CUDNN_HEAD = 128  # cuDNN trains wider heads only on some GPUs.


@dataclass(frozen=True, kw_only=True)
class GroupedQuery:
    """The `Attention` of Llama and its relatives."""

    fused_norms: ClassVar = {"linear_qkv": "input_layernorm"}

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    gated: bool = False
    """Whether a sigmoid gate, which is projected like the queries, scales the heads' output."""
    qkv_bias: bool = False
    output_bias: bool = False
    """Megatron has one switch for this bias and those of the layer's experts, so they go together."""
    qk_norm: Norm | None = None
    """Applied to each query and key head. Megatron needs it to equal the layer's norm."""
    norms_across_heads: bool = False
    """Whether `qk_norm` takes all the heads as one vector, with a weight for each of its values."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} attention heads do not divide into {self.kv_heads} key-value heads")

    @property
    def dot_product(self) -> DotProduct:
        return DotProduct(self.scale, self.window, self.soft_cap)

    def writes_scores(self, itemsize: int) -> bool:
        """Whether torch has no kernel for it on a GPU in a type of this size, so that its scores are written out."""
        return self.soft_cap is not None or (self.sinks and itemsize == _FP32)

    @property
    def suits_transformer_engine(self) -> bool:
        return not (self.window or self.soft_cap or self.sinks) and self.head_dim <= _WIDEST_CUDNN_HEAD

    @property
    def _heights(self) -> dict[str, int]:
        """The rows of each part of the input projection, in Megatron's order."""
        queries = dict.fromkeys(["q", "q_gate"] if self.gated else ["q"], self.heads * self.head_dim)
        return queries | dict.fromkeys("kv", self.kv_heads * self.head_dim)

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        heights = self._heights
        yield Parameter("linear_qkv", {role: (rows, hidden) for role, rows in heights.items()}, "rows", self.kv_heads)
        yield Parameter("linear_proj", {"o": (hidden, heights["q"])}, "columns")
        if self.qkv_bias:
            biases = {role + "_bias": (rows,) for role, rows in heights.items()}
            yield Parameter("linear_qkv.bias", biases, "rows", self.kv_heads)
        if self.output_bias:
            yield Parameter("linear_proj.bias", {"o_bias": (hidden,)})
        if self.qk_norm:
            for role in "qk":
                width = heights[role] if self.norms_across_heads else self.head_dim
                yield Parameter(f"{role}_layernorm", {f"{role}_norm": (width,)})
        if self.sinks:
            yield Parameter("core_attention.sinks", {"sinks": (self.heads,)}, "rows")

    def split_by_trainer(self, tp: int) -> dict[str, int]:
        # With more ranks than key-value heads, Megatron splits each head's projection instead.
        if tp > self.kv_heads and tp % self.kv_heads == 0:
            return {"query, key and value rows": sum(self._heights.values())}
        return {"key-value heads": self.kv_heads}

    def split_by_context(self, tp: int) -> dict[str, int]:
        return {}

    def split_by_engine(self, tp: int) -> dict[str, int]:
        # With more ranks than key-value heads, SGLang repeats the heads.
        return {"key-value heads": self.kv_heads} if tp % self.kv_heads else {}

    def token_flops(self) -> int:
        return 0

    def pair_flops(self) -> int:
        return 4 * self.heads * self.head_dim

    def saved_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        around = 0
        if self.norms_across_heads:  # They save their inputs in fp32, before and after scaling.
            around += 2 * _FP32 * (queries + keys)
        elif self.qk_norm:  # The inputs of the query and key norms are views of the whole projection.
            around += itemsize * sum(self._heights.values())
        if self.gated:  # The sigmoid, and the output that it has scaled.
            around += (_FP32 + itemsize) * queries
        if kernel == "transformer_engine":
            return around + 2 * itemsize * (queries + keys)
        if kernel == "gpu":  # torch's kernels take keys and values that are repeated for each query head.
            return around + 2 * itemsize * (queries + (keys if self.writes_scores(itemsize) else queries) * key_rows)
        return around + itemsize * queries + 2 * _FP32 * (queries + keys * key_rows)

    def scratch_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        if kernel == "transformer_engine" or self.writes_scores(itemsize):
            return 0
        # The gradients of the kernel's inputs and output. That of the sinks takes two products in fp32.
        return self.heads * self.head_dim * (itemsize * (2 + 2 * key_rows) + (2 * _FP32 if self.sinks else 0))

    def cached_values(self, tp: int) -> int:
        return 2 * max(1, self.kv_heads // tp) * self.head_dim

    def state_values(self, tp: int) -> int:
        return 0

    def forward(self, hidden: Tensor, weights: Tensors, rotations: Rotations, attend: Callable[..., Tensor]) -> Tensor:
        fused = linear(hidden, weights["linear_qkv"], weights.get("linear_qkv.bias")).unflatten(-1, (-1, self.head_dim))
        queries, *gates, keys, values = fused.split([rows // self.head_dim for rows in self._heights.values()], 1)
        if self.qk_norm:
            queries = _normed(self.qk_norm, queries, weights["q_layernorm"])
            keys = _normed(self.qk_norm, keys, weights["k_layernorm"])
        queries, keys = rotations(self.rope)(torch.cat([queries, keys], 1)).split([self.heads, self.kv_heads], 1)
        sinks = {"sinks": weights["core_attention.sinks"]} if self.sinks else {}
        output = attend(queries, keys, values, **sinks)
        if self.gated:
            output = (output * gates[0].float().sigmoid()).to(hidden.dtype)
        return linear(output.flatten(1), weights["linear_proj"], weights.get("linear_proj.bias"))

    def decode_cache(self, rows: DecodeRows, dtype: torch.dtype) -> KeyValueCache:
        return KeyValueCache(self.dot_product, rows, dtype, heads=self.kv_heads, head_dim=self.head_dim)

    def slot_cache(self, device: torch.device, dtype: torch.dtype) -> PagedCache:
        return PagedCache(self.dot_product, device, dtype, heads=self.kv_heads, head_dim=self.head_dim)


def _normed(norm: Norm, heads: Tensor, weight: Tensor) -> Tensor:
    """Normalise each head or all of them together, whichever the weight's length says."""
    return norm(heads.reshape(len(heads), -1, len(weight)), weight).view(heads.shape)
