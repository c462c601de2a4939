"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value projections."""

from moe.attention import Attention
from moe.families.qwen_windows import QwenWindows


class Qwen2(QwenWindows):
    class_name = "Qwen2ForCausalLM"
    model_types = ("qwen2",)

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(layer, qkv_bias=True)
