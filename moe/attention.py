"""What a kind of attention must provide. Each kind has one more file in megatron_rl/actor, for its Megatron spec.

The kinds are in `grouped_query.py`, `latent.py` and `gated_delta.py`.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar, Literal, Protocol

import torch
from torch import Tensor

from moe.decode_rows import DecodeRows
from moe.pages import Joining, PageTable
from moe.rope import Rope, Rotation
from moe.weights import Parameter, Tensors

type Rotations = Callable[[Rope], Rotation]
"""Gives the rotation of the current tokens' positions. Layers with the same RoPE share one."""
type TrainingKernel = Literal["transformer_engine", "fla", "gpu", "cpu"]
"""Whose kernel trains attention: Transformer Engine's, flash-linear-attention's, or ours on a GPU or on a CPU."""


class DecodeCache(Protocol):
    """What one layer remembers of one decode batch. Its inputs and outputs have one row for each token.

    Any of the layer's weights that it needs come as keyword arguments.
    """

    def prefill(self, *inputs: Tensor, **weights: Tensor) -> Tensor:
        """Store the prompts that `DecodeRows` is prefilling, and return their tokens' attention."""

    def decode(self, *inputs: Tensor, **weights: Tensor) -> Tensor:
        """Store each row's newest token, and return its attention."""

    def move_rows(self, sources: Tensor, targets: Tensor) -> None:
        """Copy running rows over finished ones, then forget the rows that `DecodeRows` no longer has."""


class SlotCache(Protocol):
    """What one layer remembers of rows that decode in steps of a fixed shape. Only `grow` moves its tensors.

    Its inputs, outputs and weights are those of a `DecodeCache`.
    """

    def grow(self, rows: int, pages: int) -> None:
        """Make room for this many rows and pages, and keep what is stored."""

    def prefill(self, joining: Joining, *inputs: Tensor, **weights: Tensor) -> Tensor:
        """Store the prompts for their first rows, and return their tokens' attention."""

    def decode(self, table: PageTable, *inputs: Tensor, **weights: Tensor) -> Tensor:
        """Store the newest token of each of the first rows, and return its attention. A CUDA graph captures this."""

    def copy_rows(self, sources: Tensor, targets: Tensor) -> None:
        """Copy what the rows keep outside their pages."""

    def clear_row(self, row: int) -> None:
        """Make this a row that has seen no token."""


class Attention(Protocol):
    """One layer's attention. A kind of attention is a frozen dataclass with these members."""

    fused_norms: ClassVar[dict[str, str]]
    """The linear layers into which Transformer Engine fuses a norm, each with that norm's parameter name."""

    @property
    def heads(self) -> int:
        """The query heads, which every tensor-parallel size must divide."""

    @property
    def window(self) -> int | None:
        """The most keys that a query attends to, if there is a limit."""

    @property
    def suits_transformer_engine(self) -> bool:
        """Whether Transformer Engine has a fused kernel for it on every GPU and in every layout."""

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        """Its rows of the weight table."""

    def split_by_trainer(self, tp: int) -> dict[str, int]:
        """The other sizes that `parallel.tp` must divide, by what they count."""

    def split_by_context(self, tp: int) -> dict[str, int]:
        """The sizes that `parallel.cp` must divide, by what they count."""

    def split_by_engine(self, tp: int) -> dict[str, int]:
        """The other sizes that `rollout.tp` must divide, by what they count."""

    def token_flops(self) -> int:
        """The forward FLOPs of one token, beyond those in the weight matrices and in `pair_flops`."""

    def pair_flops(self) -> int:
        """The forward FLOPs of one query attending to one key."""

    def saved_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        """What a token saves for the backward pass. Our kernels gather `key_rows` rows of keys for each token."""

    def scratch_bytes(self, kernel: TrainingKernel, itemsize: int, key_rows: float) -> float:
        """The most that a token holds beyond that during a pass on a GPU. Neither figure counts attention's scores."""

    def cached_values(self, tp: int) -> int:
        """The values that a token adds to the cache on each of an engine's `tp` GPUs."""

    def state_values(self, tp: int) -> int:
        """The fp32 values that a sequence of any length keeps on each of an engine's `tp` GPUs."""

    def forward(self, hidden: Tensor, weights: Tensors, rotations: Rotations, attend: Callable[..., Tensor]) -> Tensor:
        """The embedded engine's pass. `attend` hands its arguments to the `DecodeCache` of each token's batch."""

    def decode_cache(self, rows: DecodeRows, dtype: torch.dtype) -> DecodeCache:
        """An empty cache for these rows."""

    def slot_cache(self, device: torch.device, dtype: torch.dtype) -> SlotCache:
        """A cache that has no room yet."""
