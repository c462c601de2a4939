"""GLM-4.7-Flash: DeepSeek-V3 with other defaults, and a list that says which layers are dense."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from moe.errors import ModelError
from moe.families.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    class_name = "Glm4MoeLiteForCausalLM"
    model_types = ("glm4_moe_lite",)

    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    n_group: PositiveInt | None = 1
    topk_group: PositiveInt | None = 1
    routed_scaling_factor: PositiveFloat = 1.8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def is_dense(self, layer: int) -> bool:
        kinds = self.mlp_layer_types
        if kinds is None:
            return layer == 0
        if len(kinds) != self.num_hidden_layers:
            raise ModelError(f"mlp_layer_types has {len(kinds)} entries for {self.num_hidden_layers} layers")
        return kinds[layer] == "dense"
