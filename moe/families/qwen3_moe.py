"""Qwen3-MoE: softmax routing, no shared expert."""

from pydantic import AliasChoices, Field, PositiveInt

from moe.architecture import Experts, Mlp
from moe.families.base import LAYER, fused_expert_names, mlp_names
from moe.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    class_name = "Qwen3MoeForCausalLM"
    weight_names = (
        Qwen3.weight_names | {"router": LAYER + "mlp.gate.weight"} | mlp_names("expert", "mlp.experts.{expert}")
    )
    fused_names = fused_expert_names("mlp.experts")

    model_type: str = Field(default="qwen3_moe", pattern="^qwen3_moe$")
    head_dim: PositiveInt | None = None
    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def mlp(self, layer: int) -> Mlp | Experts:
        if (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or []):
            return super().mlp(layer)
        return Experts(
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalize=self.norm_topk_prob,
        )
