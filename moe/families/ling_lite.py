"""Ling-lite and Ring-lite: softmax routing, shared experts, and query, key and value in one tensor."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moe.architecture import Architecture, Experts, Mlp
from moe.attention import Attention
from moe.families.base import LAYER, Family, mlp_names


class LingLite(Family):
    class_name = "BailingMoeForCausalLM"
    weight_names = Family.weight_names | {
        "embedding": "model.word_embeddings.weight",
        **dict.fromkeys("qkv", LAYER + "attention.query_key_value.weight"),
        **dict.fromkeys(("q_bias", "k_bias", "v_bias"), LAYER + "attention.query_key_value.bias"),
        "o": LAYER + "attention.dense.weight",
        "router": LAYER + "mlp.gate.weight",
        **mlp_names("expert", "mlp.experts.{expert}"),
        **mlp_names("shared", "mlp.shared_experts"),
    }

    intermediate_size: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-5
    use_qkv_bias: bool = False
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
    # Ling 2's fields. Under this class name, implementations disagree on whether they count.
    use_qk_norm: bool = Field(default=False, le=False)
    routed_scaling_factor: float = Field(default=1.0, ge=1, le=1)
    score_function: str = Field(default="softmax", pattern="^softmax$")
    n_group: int = Field(default=1, le=1)

    @model_validator(mode="after")
    def _rotary_fields_agree(self) -> Self:
        dims = self.rope().dims
        if self.rotary_dim not in (None, dims):
            raise ValueError(f"rotary_dim is {self.rotary_dim}, but partial_rotary_factor gives {dims}")
        return self

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(qkv_bias=self.use_qkv_bias, qk_norm=self.norm if self.use_qk_norm else None)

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
