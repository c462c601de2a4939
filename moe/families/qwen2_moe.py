"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts and a gated shared expert."""

from moe.attention import Attention
from moe.families.qwen_experts import QwenExperts
from moe.families.qwen_windows import QwenWindows


class Qwen2Moe(QwenWindows, QwenExperts):
    class_name = "Qwen2MoeForCausalLM"
    model_types = ("qwen2_moe",)

    qkv_bias: bool = True

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(layer, qkv_bias=self.qkv_bias)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < (self.max_window_layers or 0)
