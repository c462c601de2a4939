"""DeepSeek-V2: latent attention, and softmax routing that may keep to the best groups of experts."""

import logging
from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moe.architecture import Architecture, Experts
from moe.families.deepseek_v3 import DeepseekV3

_log = logging.getLogger(__name__)


class DeepseekV2(DeepseekV3):
    class_name = "DeepseekV2ForCausalLM"
    model_types = ("deepseek_v2",)

    n_routed_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "n_routed_experts"))
    n_shared_experts: NonNegativeInt | None = 2
    first_k_dense_replace: NonNegativeInt = 0
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: PositiveFloat = 1.0
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    num_nextn_predict_layers: NonNegativeInt | None = 0

    rope_interleave: Literal[True] = True
    scoring_func: Literal["softmax"] = "softmax"

    def experts(self) -> Experts:
        by_groups = self.topk_method == "group_limited_greedy"
        return Experts(
            count=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            shared_width=self.moe_intermediate_size * (self.n_shared_experts or 0),
            normalize=False,
            gate_scale=self.routed_scaling_factor,
            groups=(self.n_group or 1) if by_groups else 1,
            top_groups=(self.topk_group or 1) if by_groups else 1,
            scored_in_group=1,
        )

    def architecture(self) -> Architecture:
        if self.norm_topk_prob:
            _log.warning("In DeepSeek-V2's config.json, norm_topk_prob has no effect, as it has none in transformers.")
        return super().architecture()
