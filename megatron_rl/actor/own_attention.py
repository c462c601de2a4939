"""The base of the kinds of attention for which Megatron's own modules cannot take a pack with shared prompts."""

from typing import Any

from megatron.core.models.backends import get_backend
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import nn

from moe.attention import Attention


def head_fields(heads: int, key_dim: int) -> dict[str, Any]:
    """Megatron checks these fields of every layer's config, also where its own attention module is not used."""
    return {"num_attention_heads": heads, "num_query_groups": heads, "kv_channels": key_dim}


class OwnAttention(nn.Module):
    """A whole attention module, between the tensor-parallel linear layers of the run's backend.

    Its input and its output are `[this tensor rank's tokens, 1, hidden]`.
    """

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection) -> None:
        super().__init__()
        self._config = config
        self._tensor_group = pg_collection.tp
        self._context_group = pg_collection.cp
        self._backend = get_backend(config.transformer_impl)

    @classmethod
    def put_into(cls, layer: TransformerLayerSubmodules, attention: Attention, **options: Any) -> None:
        """Make the layer build this class. `options` are further arguments of its constructor."""
        layer.self_attention = ModuleSpec(module=cls, params={"attention": attention, **options})

    def _column_parallel(self, inputs: int, outputs: int) -> nn.Module:
        """A layer that gathers all tokens, and gives this rank's share of the outputs."""
        return self._linear(self._backend.column_parallel_linear(), inputs, outputs, gather_output=False)

    def _row_parallel(self, inputs: int, outputs: int) -> nn.Module:
        """A layer that takes this rank's share of the inputs, and gives the sum for this rank's tokens."""
        return self._linear(self._backend.row_parallel_linear(), inputs, outputs, input_is_parallel=True)

    def _linear(self, kind: type[nn.Module], inputs: int, outputs: int, **options: Any) -> nn.Module:
        config = self._config
        options |= {"bias": False, "skip_bias_add": False, "is_expert": False, "tp_group": self._tensor_group}
        return kind(inputs, outputs, config=config, init_method=config.init_method, **options)

    def set_for_recompute_input_layernorm(self) -> None:
        """Megatron calls this under FP8, to save memory. Nothing depends on it."""
