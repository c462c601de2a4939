"""Grouped-query attention in Megatron. It applies RoPE itself, because Megatron's packed RoPE ignores position ids."""

from functools import partial
from typing import Any

from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.mappings import (
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor, nn

from megatron_rl.actor.layers import RMSNorm, replicated_parameter, sharded_parameter
from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.actor.packed_attention import attend
from megatron_rl.actor.te_attention import TransformerEngineAttention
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
        "add_bias_linear": attention.output_bias,
        "attention_output_gate": attention.gated,
    }


def adapt_spec(layer: TransformerLayerSubmodules, attention: GroupedQuery, run_spec: RunSpec) -> None:
    """Put our modules into the stock spec that Megatron has made from those fields."""
    modules = layer.self_attention.submodules
    if run_spec.training_kernel == "transformer_engine":
        modules.core_attention = partial(TransformerEngineAttention, modules.core_attention, attention)
    else:
        modules.core_attention = partial(PackedAttention, attention)
    if attention.norms_across_heads:
        modules.q_layernorm = partial(NormAcrossHeads, attention.heads)
        modules.k_layernorm = partial(NormAcrossHeads, attention.kv_heads)
    elif attention.qk_norm and not run_spec.use_te:
        modules.q_layernorm = RMSNorm
        modules.k_layernorm = RMSNorm


class PackedAttention(nn.Module):
    """Core attention by our kernels."""

    def __init__(
        self, attention: GroupedQuery, config: TransformerConfig, pg_collection: ProcessGroupCollection, **_: Any
    ) -> None:
        super().__init__()
        self._attention = attention
        self._context_group = pg_collection.cp
        self.sinks = sharded_parameter(config, attention.heads // pg_collection.tp.size()) if attention.sinks else None

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: None, *, packed_seq_params: MicroBatch, **_: Any
    ) -> Tensor:
        rotate = packed_seq_params.rotations(self._attention.rope)
        inputs = (rotate(queries), rotate(keys), values, self.sinks)
        return attend(packed_seq_params, self._attention.dot_product, self._context_group, *inputs)


class NormAcrossHeads(nn.Module):
    """One RMSNorm over all the heads, of which each tensor rank has only some."""

    def __init__(self, heads: int, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = replicated_parameter(config, heads * hidden_size)
        self._eps = eps
        self._group = parallel_state.get_tensor_model_parallel_group()
        self._first_head = self._group.rank() * heads // self._group.size()

    def forward(self, heads: Tensor) -> Tensor:
        count, head_dim = heads.shape[-2:]
        wide = heads.float()
        own_share = wide.square().mean((-2, -1), keepdim=True) / self._group.size()
        # The first sums over the ranks in the forward pass, and the second in the backward pass.
        mean = reduce_from_tensor_model_parallel_region(own_share, self._group)
        mean = copy_to_tensor_model_parallel_region(mean, self._group)
        weight = self.weight.view(-1, head_dim)[self._first_head : self._first_head + count]
        return (wide * (mean + self._eps).rsqrt() * weight).to(heads.dtype)
