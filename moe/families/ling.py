"""What the Ling families share: shared experts, and query, key and value in one tensor."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from moe.architecture import Architecture, Experts, Mlp
from moe.attention import Attention
from moe.errors import ModelError
from moe.families.base import Family
from moe.families.names import EXPERT_NAMES, LAYER, mlp_names


class Ling(Family):
    weight_names = Family.weight_names | EXPERT_NAMES | mlp_names("shared", "mlp.shared_experts")
    weight_names |= dict.fromkeys("qkv", LAYER + "attention.query_key_value.weight")
    weight_names |= dict.fromkeys(("q_bias", "k_bias", "v_bias"), LAYER + "attention.query_key_value.bias")
    weight_names |= {"embedding": "model.word_embeddings.weight", "o": LAYER + "attention.dense.weight"}

    intermediate_size: PositiveInt | None = None
    use_qkv_bias: bool = False
    use_qk_norm: bool
    norm_head: bool = False
    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    num_shared_experts: NonNegativeInt | None = 0
    moe_intermediate_size: PositiveInt
    moe_shared_expert_intermediate_size: PositiveInt | None = None
    first_k_dense_replace: NonNegativeInt = 0
    norm_topk_prob: bool = True
    rotary_dim: PositiveInt | None = None

    use_bias: Literal[False] = False
    norm_softmax: Literal[False] = False
    use_sliding_window: Literal[False] = False

    def attention(self, layer: int) -> Attention:
        dims = self.rope().dims
        if self.rotary_dim not in (None, dims):
            raise ModelError(f"rotary_dim is {self.rotary_dim}, but partial_rotary_factor gives {dims}")
        return self.grouped_query(layer, qkv_bias=self.use_qkv_bias, qk_norm=self.norm if self.use_qk_norm else None)

    def mlp(self, layer: int) -> Mlp | Experts:
        return super().mlp(layer) if layer < self.first_k_dense_replace else self.experts()

    def experts(self) -> Experts:
        shared_unit = self.moe_shared_expert_intermediate_size or self.moe_intermediate_size
        return Experts(
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            shared_width=shared_unit * (self.num_shared_experts or 0),
            # Ling leaves a lone expert's gate at its score.
            normalize=self.norm_topk_prob and self.num_experts_per_tok > 1,
        )

    def architecture(self) -> Architecture:
        return replace(super().architecture(), norm_head=self.norm_head)
