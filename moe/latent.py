"""Multi-head latent attention (MLA): its weights, its costs, and its pass in the embedded engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from moe.architecture import Norm
from moe.attention import Rotations, TrainingKernel
from moe.decode_rows import DecodeRows
from moe.dot_product import DotProduct
from moe.key_value_cache import KeyValueCache
from moe.paged_cache import PagedCache
from moe.products import linear
from moe.rope import Rope
from moe.weights import Parameter, Tensors

_FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Latent:
    """DeepSeek's `Attention`. Each token has one small latent vector, from which every head's key and value is made.

    A key has two pieces: one of its own that is not rotated, and a rotated one that all heads share.
    """

    fused_norms: ClassVar[dict[str, str]] = {}

    heads: int
    query_rank: int | None
    """The width of the queries' own latent vector. With None, one matrix makes the queries."""
    kv_rank: int
    unrotated_dim: int
    value_dim: int
    rope: Rope
    interleaved: bool
    """Whether RoPE turns neighbouring dimensions together, and not those that lie half a head apart."""
    scale: float
    norm: Norm
    """The norm of the latent vectors."""

    @property
    def key_dim(self) -> int:
        return self.unrotated_dim + self.rope.dims

    @property
    def dot_product(self) -> DotProduct:
        return DotProduct(self.scale)

    @property
    def window(self) -> None:
        return None

    @property
    def suits_transformer_engine(self) -> bool:
        """cuDNN trains such wide heads only on some GPUs."""
        return False

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        queries = self.heads * self.key_dim
        if self.query_rank:
            yield Parameter("linear_q_down_proj", {"q_down": (self.query_rank, hidden)})
        yield Parameter("linear_kv_down_proj", {"kv_down": (self.kv_rank + self.rope.dims, hidden)})
        if self.query_rank:
            yield Parameter("q_layernorm", {"q_latent_norm": (self.query_rank,)})
            yield Parameter("linear_q_proj", {"q_up": (queries, self.query_rank)}, "rows")
        else:
            yield Parameter("linear_q_proj", {"q": (queries, hidden)}, "rows")
        yield Parameter("kv_layernorm", {"kv_latent_norm": (self.kv_rank,)})
        keys_and_values = self.heads * (self.unrotated_dim + self.value_dim)
        yield Parameter("linear_kv_up_proj", {"kv_up": (keys_and_values, self.kv_rank)}, "rows", packable=False)
        yield Parameter("linear_proj", {"o": (hidden, self.heads * self.value_dim)}, "columns")

    def split_by_trainer(self, tp: int) -> dict[str, int]:
        return {}

    def split_by_context(self, tp: int) -> dict[str, int]:
        return {}

    def split_by_engine(self, tp: int) -> dict[str, int]:
        return {}

    def token_flops(self) -> int:
        return 0

    def pair_flops(self) -> int:
        return 2 * self.heads * (self.key_dim + self.value_dim)

    def saved_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        latents = 2 * ((self.query_rank or 0) + self.kv_rank) + self.rope.dims
        output = self.heads * self.value_dim
        # The kernels pad values to the width of the keys.
        in_kernel = 2 * self.heads * max(self.key_dim, self.value_dim) * (1 + key_rows)
        return itemsize * (latents + output) + (_FP32 if kernel == "cpu" else itemsize) * in_kernel

    def scratch_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        # The kernel's inputs as they are made, and a copy of one in fp32, before and after its rows are gathered.
        return self.heads * max(self.key_dim, self.value_dim) * (3 * itemsize + _FP32 * key_rows)

    def cached_values(self, tp: int) -> int:
        return self.kv_rank + self.rope.dims  # Every GPU has all of it.

    def state_values(self, tp: int) -> int:
        return 0

    def rotated(self, pieces: Tensor, rotations: Rotations) -> Tensor:
        """Apply RoPE to `[tokens, heads, rope.dims]`. Queries and keys are reordered alike, so no product changes."""
        if self.interleaved:
            pieces = pieces.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return rotations(self.rope)(pieces)

    def forward(self, hidden: Tensor, weights: Tensors, rotations: Rotations, attend: Callable[..., Tensor]) -> Tensor:
        """Attends to the latent vectors themselves, so that only they are cached.

        The matrix that would make the keys is applied to the queries instead, and that of the values to the output.
        """
        source = hidden
        if self.query_rank:
            source = self.norm(linear(hidden, weights["linear_q_down_proj"]), weights["q_layernorm"])
        queries = linear(source, weights["linear_q_proj"]).unflatten(-1, (self.heads, -1))
        unrotated, rotary = queries.split([self.unrotated_dim, self.rope.dims], -1)
        compressed = linear(hidden, weights["linear_kv_down_proj"])[:, None]
        latent, rotary_key = compressed.split([self.kv_rank, self.rope.dims], -1)
        by_head = weights["linear_kv_up_proj"].unflatten(0, (self.heads, -1))
        to_keys, to_values = by_head.split([self.unrotated_dim, self.value_dim], 1)
        queries = torch.cat([torch.einsum("thd,hdr->thr", unrotated, to_keys), self.rotated(rotary, rotations)], -1)
        keys = torch.cat([self.norm(latent, weights["kv_layernorm"]), self.rotated(rotary_key, rotations)], -1)
        output = torch.einsum("thr,hdr->thd", attend(queries, keys)[..., : self.kv_rank], to_values)
        return linear(output.flatten(1), weights["linear_proj"])

    def decode_cache(self, rows: DecodeRows, dtype: torch.dtype) -> KeyValueCache:
        width = self.cached_values(tp=1)
        return KeyValueCache(self.dot_product, rows, dtype, heads=1, head_dim=width, keys_are_values=True)

    def slot_cache(self, device: torch.device, dtype: torch.dtype) -> PagedCache:
        width = self.cached_values(tp=1)
        return PagedCache(self.dot_product, device, dtype, heads=1, head_dim=width, keys_are_values=True)
