"""Qwen3-MoE: softmax routing, no shared expert."""

from moe.attention import Attention
from moe.families.qwen_experts import QwenExperts


class Qwen3Moe(QwenExperts):
    class_name = "Qwen3MoeForCausalLM"
    model_types = ("qwen3_moe",)

    use_sliding_window: bool = False
    sliding_window: int | None = 4096

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(layer, qk_norm=self.norm)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @property
    def shared_width(self) -> int:
        return 0
