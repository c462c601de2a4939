"""Gemma 2: a window in every other layer, and soft caps on attention scores and on logits."""

from pydantic import PositiveFloat

from moe.attention import Attention
from moe.families.gemma import Gemma


class Gemma2(Gemma):
    class_name = "Gemma2ForCausalLM"
    model_types = ("gemma2",)

    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(layer, scale=self.query_pre_attn_scalar**-0.5, soft_cap=self.attn_logit_softcapping)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.has_type(layer, "sliding_attention", default=layer % 2 == 0) else None
