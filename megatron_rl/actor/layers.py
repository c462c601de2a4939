"""The few modules that we plug into Megatron's layer spec."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_rl.actor.fused import RootMeanSquare
from megatron_rl.actor.micro_batch import MicroBatch


class RMSNorm(nn.RMSNorm):
    """Megatron's own fallback norm refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        # Makes Megatron sum this gradient over the tensor ranks, each of which saw only some of the tokens.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return RootMeanSquare.apply(x, self.weight, self.eps) if x.is_cpu else super().forward(x)


class PackedAttention(nn.Module):
    """Core attention over a pack. It applies RoPE itself, because Megatron's packed RoPE ignores position ids."""

    def __init__(self, pg_collection: ProcessGroupCollection, **_: Any) -> None:
        super().__init__()
        self._context_group = pg_collection.cp

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: None, *, packed_seq_params: MicroBatch, **_: Any
    ) -> Tensor:
        batch = packed_seq_params
        queries = batch.rotate(queries)
        keys = batch.rotate(keys)
        if self._context_group.size() > 1:
            both = gather_from_sequence_parallel_region(torch.stack([keys, values], 1), group=self._context_group)
            keys, values = both.unbind(1)
        return batch.attend(queries, keys, values)


def with_rotation(build_attention: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """Transformer Engine's packed attention, behind the same RoPE as ours."""

    def rotate(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        queries, keys, values, *rest = args
        batch: MicroBatch = kwargs["packed_seq_params"]
        return (batch.rotate(queries), batch.rotate(keys), values.contiguous(), *rest), kwargs

    def build(**kwargs: Any) -> nn.Module:
        attention = build_attention(**kwargs)
        attention.register_forward_pre_hook(rotate, with_kwargs=True)
        return attention

    return build


def scaled_residual(scale: float) -> Callable[..., Callable[..., Tensor]]:
    """Takes the place of Megatron's bias-dropout-add. No supported model has a bias there, and RL uses no dropout."""

    def add(branch: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        return torch.add(residual, branch[0], alpha=scale)

    return lambda training, fused: add
