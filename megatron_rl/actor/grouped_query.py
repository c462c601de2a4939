"""Grouped-query attention in Megatron. It applies RoPE itself, because Megatron's packed RoPE ignores position ids."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor, nn

from megatron_rl.actor.layers import RMSNorm
from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.runtime.run_spec import RunSpec
from moe.grouped_query import GroupedQuery


def config_fields(attention: GroupedQuery) -> dict[str, Any]:
    """The fields of the layer's `TransformerConfig` that describe its attention."""
    return {
        "num_attention_heads": attention.heads,
        "num_query_groups": attention.kv_heads,
        "kv_channels": attention.head_dim,
        "softmax_scale": attention.scale,
        "qk_layernorm": bool(attention.qk_norm),
        "add_qkv_bias": attention.qkv_bias,
    }


def adapt_spec(layer: TransformerLayerSubmodules, attention: GroupedQuery, run_spec: RunSpec) -> None:
    """Put our modules into the stock spec that Megatron has made from those fields."""
    modules = layer.self_attention.submodules
    if run_spec.training_kernel == "transformer_engine":
        modules.core_attention = partial(_with_rotation, modules.core_attention, attention)
    else:
        modules.core_attention = partial(PackedAttention, attention)
    if attention.qk_norm and not run_spec.use_te:
        modules.q_layernorm = RMSNorm
        modules.k_layernorm = RMSNorm


class PackedAttention(nn.Module):
    """Core attention over a pack, in which responses may share a prompt."""

    def __init__(self, attention: GroupedQuery, pg_collection: ProcessGroupCollection, **_: Any) -> None:
        super().__init__()
        self._attention = attention
        self._context_group = pg_collection.cp

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: None, *, packed_seq_params: MicroBatch, **_: Any
    ) -> Tensor:
        rotate = packed_seq_params.rotations(self._attention.rope)
        queries = rotate(queries)
        keys = rotate(keys)
        if self._context_group.size() > 1:
            both = gather_from_sequence_parallel_region(torch.stack([keys, values], 1), group=self._context_group)
            keys, values = both.unbind(1)
        return packed_seq_params.kernels(self._attention.head_dim)(queries, keys, values, self._attention.scale)


def _with_rotation(build: Callable[..., nn.Module], attention: GroupedQuery, **options: Any) -> nn.Module:
    """Build Transformer Engine's packed attention, behind the same RoPE as ours."""

    def rotate_inputs(_: nn.Module, args: Any, kwargs: Any) -> Any:
        queries, keys, values, *rest = args
        rotate = kwargs["packed_seq_params"].rotations(attention.rope)
        return (rotate(queries), rotate(keys), values.contiguous(), *rest), kwargs

    module = build(**options)
    module.register_forward_pre_hook(rotate_inputs, with_kwargs=True)
    return module
