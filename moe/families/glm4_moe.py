"""GLM-4.5 and its successors: DeepSeek-V3's experts, and grouped-query attention that rotates half of each head."""

from pydantic import Field, PositiveFloat

from moe.attention import Attention
from moe.families.deepseek_experts import DeepseekExperts


class Glm4Moe(DeepseekExperts):
    class_name = "Glm4MoeForCausalLM"
    model_types = ("glm4_moe",)

    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: float = Field(default=0.5, gt=0, le=1)
    attention_bias: bool = False
    use_qk_norm: bool = False

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(layer, qkv_bias=self.attention_bias, qk_norm=self.norm if self.use_qk_norm else None)
