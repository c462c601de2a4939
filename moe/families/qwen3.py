"""Dense Qwen3: Llama with an RMSNorm on each query and key head."""

from pydantic import PositiveInt

from moe.attention import Attention
from moe.families.qwen_windows import QwenWindows


class Qwen3(QwenWindows):
    class_name = "Qwen3ForCausalLM"
    model_types = ("qwen3",)

    head_dim: PositiveInt | None = 128

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(layer, qk_norm=self.norm)
