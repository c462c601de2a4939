"""What Gemma 2 and 3 share: zero-centred norms before and after each branch, GeGLU, and a scaled embedding."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from moe.activation import Activation
from moe.architecture import Architecture, LayerSpec, Mlp, Norm
from moe.families.base import Family
from moe.families.names import LAYER


class Gemma(Family):
    other_layer_types = ("sliding_attention",)
    weight_names = Family.weight_names | {
        "attention_output_norm": LAYER + "post_attention_layernorm.weight",
        "mlp_norm": LAYER + "pre_feedforward_layernorm.weight",
        "mlp_output_norm": LAYER + "post_feedforward_layernorm.weight",
    }

    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: int | None = 4096
    final_logit_softcapping: PositiveFloat | None = None

    hidden_act: str | None = None  # transformers reads only hidden_activation.
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False] | None = None

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, zero_centered=True)

    def layer_spec(self, layer: int) -> LayerSpec:
        return replace(super().layer_spec(layer), norms_outputs=True)

    def mlp(self, layer: int) -> Mlp:
        return Mlp(self.intermediate_size, Activation(function="gelu_tanh"))

    def architecture(self) -> Architecture:
        cap = self.final_logit_softcapping
        return replace(super().architecture(), embedding_scale=self.hidden_size**0.5, logit_soft_cap=cap)
