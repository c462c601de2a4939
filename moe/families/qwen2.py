"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value projections."""

from typing import Literal

from moe.attention import Attention
from moe.families.base import LAYER, Family


class Qwen2(Family):
    class_name = "Qwen2ForCausalLM"
    weight_names = Family.weight_names | {f"{role}_bias": f"{LAYER}self_attn.{role}_proj.bias" for role in "qkv"}

    model_type: Literal["qwen2"] = "qwen2"

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(qkv_bias=True)
