"""Ling 2: sigmoid routing within the best groups of experts, a selection bias, QK norm and partial RoPE."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from moe.architecture import Experts
from moe.families.ling import Ling
from moe.families.names import LAYER


class Ling2(Ling):
    class_name = "BailingMoeV2ForCausalLM"
    weight_names = Ling.weight_names | {
        "q_norm": LAYER + "attention.query_layernorm.weight",
        "k_norm": LAYER + "attention.key_layernorm.weight",
        "router_bias": LAYER + "mlp.gate.expert_bias",
    }

    head_dim: PositiveInt | None = 128
    rope_theta: PositiveFloat = 600_000.0
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    use_qk_norm: bool = True
    num_shared_experts: NonNegativeInt | None = 1
    first_k_dense_replace: NonNegativeInt = 1
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    routed_scaling_factor: PositiveFloat = 1.0
    moe_router_enable_expert_bias: bool = True
    num_nextn_predict_layers: NonNegativeInt | None = 0

    score_function: Literal["sigmoid"] = "sigmoid"

    def experts(self) -> Experts:
        return replace(
            super().experts(),
            score="sigmoid",
            gate_scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
            selection_bias=self.moe_router_enable_expert_bias,
        )

    def untrained_modules(self) -> tuple[str, ...]:
        return self.multi_token_layers(self.num_nextn_predict_layers)
