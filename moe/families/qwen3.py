"""Dense Qwen3: Llama with an RMSNorm on each query and key head."""

from pydantic import Field, PositiveInt

from moe.attention import Attention
from moe.families.base import LAYER, Family


class Qwen3(Family):
    class_name = "Qwen3ForCausalLM"
    weight_names = Family.weight_names | {f"{role}_norm": f"{LAYER}self_attn.{role}_norm.weight" for role in "qk"}

    model_type: str = Field(default="qwen3", pattern="^qwen3$")
    head_dim: PositiveInt | None = 128

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(qk_norm=self.norm)
