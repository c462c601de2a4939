"""Rotary grouped-query attention: its weights, its costs, and its pass and key-value cache in the embedded engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.architecture import Norm
from moe.attention import Rotations, TrainingKernel
from moe.decode_rows import DecodeRows
from moe.errors import ModelError
from moe.products import linear
from moe.rope import Rope
from moe.weights import Parameter, Tensors

_FIRST_CAPACITY = 32
_FP32 = 4


@dataclass(frozen=True, kw_only=True)
class GroupedQuery:
    """The `Attention` of Llama and its relatives."""

    fused_norms: ClassVar = {"linear_qkv": "input_layernorm"}

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    qkv_bias: bool = False
    qk_norm: Norm | None = None
    """Applied to each query and key head. Megatron needs it to equal the layer's norm."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} attention heads do not divide into {self.kv_heads} key-value heads")

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        heights = {"q": queries, "k": keys, "v": keys}
        yield Parameter("linear_qkv", {role: (rows, hidden) for role, rows in heights.items()}, "rows", self.kv_heads)
        yield Parameter("linear_proj", {"o": (hidden, queries)}, "columns")
        if self.qkv_bias:
            biases = {role + "_bias": (rows,) for role, rows in heights.items()}
            yield Parameter("linear_qkv.bias", biases, "rows", self.kv_heads)
        if self.qk_norm:
            yield Parameter("q_layernorm", {"q_norm": (self.head_dim,)})
            yield Parameter("k_layernorm", {"k_norm": (self.head_dim,)})

    def split_by_trainer(self, tp: int) -> dict[str, int]:
        # With more ranks than key-value heads, Megatron splits each head's projection instead.
        if tp > self.kv_heads and tp % self.kv_heads == 0:
            return {"query, key and value rows": (self.heads + 2 * self.kv_heads) * self.head_dim}
        return {"key-value heads": self.kv_heads}

    def split_by_engine(self, tp: int) -> dict[str, int]:
        # With more ranks than key-value heads, SGLang repeats the heads.
        return {"key-value heads": self.kv_heads} if tp % self.kv_heads else {}

    def pair_flops(self) -> int:
        return 4 * self.heads * self.head_dim

    def saved_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        # The inputs of the query and key norms are views of the whole projection.
        projection = queries + 2 * keys if self.qk_norm else 0
        if kernel == "transformer_engine":
            return itemsize * (projection + 2 * (queries + keys))
        if kernel == "gpu":  # Keys and values are repeated for each query head.
            return itemsize * (projection + 2 * queries * (1 + key_rows))
        return itemsize * (projection + queries) + 2 * _FP32 * (queries + keys * key_rows)

    def cached_values(self, tp: int) -> int:
        return 2 * max(1, self.kv_heads // tp) * self.head_dim

    def forward(self, hidden: Tensor, weights: Tensors, rotations: Rotations, attend: Callable[..., Tensor]) -> Tensor:
        sizes = [self.heads, self.kv_heads]
        fused = linear(hidden, weights["linear_qkv"], weights.get("linear_qkv.bias")).unflatten(-1, (-1, self.head_dim))
        queries_and_keys, values = fused.split([sum(sizes), self.kv_heads], 1)
        if self.qk_norm:
            queries, keys = queries_and_keys.split(sizes, 1)
            normed = [self.qk_norm(queries, weights["q_layernorm"]), self.qk_norm(keys, weights["k_layernorm"])]
            queries_and_keys = torch.cat(normed, 1)
        queries, keys = rotations(self.rope)(queries_and_keys).split(sizes, 1)
        return linear(attend(queries, keys, values).flatten(1), weights["linear_proj"])

    def decode_cache(self, rows: DecodeRows, dtype: torch.dtype) -> "KeyValueCache":
        return KeyValueCache(self, rows, dtype)


class KeyValueCache:
    """One layer's keys and values. A prompt's are stored once, however many rows continue it."""

    def __init__(self, attention: GroupedQuery, rows: DecodeRows, dtype: torch.dtype) -> None:
        self._attention = attention
        self._rows = rows
        # Scores must not be rounded to bf16, and only CUDA multiplies bf16 into fp32.
        self._dtype = dtype if rows.padding.is_cuda else torch.float32
        self._prompt = self._allocate(*rows.padding.shape)
        self._own = self._allocate(len(rows.prompt_of_row), min(_FIRST_CAPACITY, rows.max_new_tokens))

    def prefill(self, *inputs: Tensor) -> Tensor:
        rows = self._rows
        queries, keys, values = (
            flat.new_zeros(*rows.prefill_shape, *flat.shape[1:]).index_put_(rows.prefill_index, flat).transpose(1, 2)
            for flat in inputs
        )
        self._prompt[:, rows.prefilling, :, : keys.shape[2]] = torch.stack([keys, values])
        output = F.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=self._attention.scale, enable_gqa=True
        )
        return output.transpose(1, 2)[rows.prefill_index]

    def decode(self, *inputs: Tensor) -> Tensor:
        """Attention of each row's newest token over its prompt and its own tokens, without copying the prompt."""
        queries, keys, values = inputs
        rows = self._rows
        capacity = self._own.shape[-2]
        if rows.decoded > capacity:
            self._own = F.pad(self._own, (0, 0, 0, min(capacity, rows.max_new_tokens - capacity)))
        own_keys, own_values = self._own[..., : rows.decoded, :]
        own_keys[:, :, -1] = keys
        own_values[:, :, -1] = values
        prompt_keys, prompt_values = self._prompt
        grouped = queries.to(self._dtype).unflatten(1, (self._attention.kv_heads, -1))
        prompt_scores = rows.by_row(_scores(rows.by_prompt(grouped), prompt_keys))
        scores = torch.cat([prompt_scores.masked_fill_(rows.row_padding, -torch.inf), _scores(grouped, own_keys)], -1)
        weights = scores.mul_(self._attention.scale).softmax(-1).to(self._dtype)
        on_prompt, on_own = weights.split([prompt_keys.shape[-2], rows.decoded], -1)
        output = rows.by_row(rows.by_prompt(on_prompt) @ prompt_values).add_(on_own @ own_values)
        return output.flatten(1, 2).to(queries.dtype)

    def move_rows(self, sources: Tensor, targets: Tensor) -> None:
        filled = self._own[..., : self._rows.decoded, :]
        filled[:, targets] = filled[:, sources]
        self._own = self._own[:, : len(self._rows.prompt_of_row)]

    def _allocate(self, rows: int, tokens: int) -> Tensor:
        shape = (2, rows, self._attention.kv_heads, tokens, self._attention.head_dim)
        return self._rows.padding.new_zeros(shape, dtype=self._dtype)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """The products of queries and keys, in fp32."""
    if queries.dtype == torch.float32:
        return queries @ keys.mT
    flat = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
    return flat.unflatten(0, queries.shape[:2])
