"""gpt-oss: attention sinks, a window in every other layer, biases throughout, and a clamped SwiGLU."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from moe.activation import Activation
from moe.architecture import Experts
from moe.attention import Attention
from moe.families.base import Family
from moe.families.names import FUSED_EXPERT_NAMES, LAYER
from moe.weights import Arrangement

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Family):
    class_name = "GptOssForCausalLM"
    model_types = ("gpt_oss",)
    other_layer_types = ("sliding_attention",)
    weight_names = Family.weight_names | FUSED_EXPERT_NAMES | {"sinks": LAYER + "self_attn.sinks"}
    weight_names |= {"router": LAYER + "mlp.router.weight", "router_logit_bias": LAYER + "mlp.router.bias"}
    weight_names |= {f"{role}_bias": f"{name}_bias" for role, name in FUSED_EXPERT_NAMES.items()}

    intermediate_size: PositiveInt
    head_dim: PositiveInt | None = 64
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 150_000.0
    sliding_window: int | None = 128
    num_local_experts: int = Field(ge=2, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0
    attention_bias: Literal[True] = True

    def rope_section(self) -> dict[str, Any]:
        return self.rope_scaling or (_YARN if self.rope_parameters is None else self.rope_parameters)

    def attention(self, layer: int) -> Attention:
        return self.grouped_query(layer, sinks=True, qkv_bias=True, output_bias=True)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.has_type(layer, "sliding_attention", default=layer % 2 == 0) else None

    def mlp(self, layer: int) -> Experts:
        return Experts(
            count=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            width=self.intermediate_size,
            activation=Activation(sharpness=self.swiglu_alpha, limit=self.swiglu_limit, offset=1.0),
            biased=True,
        )

    def arrangements(self) -> dict[str, Arrangement]:
        alternating = Arrangement(groups=self.intermediate_size)  # A row of the gate, then one of the up projection.
        matrices = {"expert_gate": alternating._replace(transposed=True), "expert_down": Arrangement(transposed=True)}
        return matrices | {"expert_gate_bias": alternating}
