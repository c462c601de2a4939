"""DeepSeek-V3 and R1, Moonlight and Kimi K2: latent attention."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from moe.architecture import Norm
from moe.families.deepseek_experts import DeepseekExperts
from moe.families.names import LAYER
from moe.latent import Latent

_LATENT_NORM = Norm(1e-6)  # Whatever rms_norm_eps says, in transformers and in the checkpoints' own code.


class DeepseekV3(DeepseekExperts):
    class_name = "DeepseekV3ForCausalLM"
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "kimi_k2")
    weight_names = DeepseekExperts.weight_names | {
        "q_down": LAYER + "self_attn.q_a_proj.weight",
        "q_latent_norm": LAYER + "self_attn.q_a_layernorm.weight",
        "q_up": LAYER + "self_attn.q_b_proj.weight",
        "kv_down": LAYER + "self_attn.kv_a_proj_with_mqa.weight",
        "kv_latent_norm": LAYER + "self_attn.kv_a_layernorm.weight",
        "kv_up": LAYER + "self_attn.kv_b_proj.weight",
    }

    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True
    first_k_dense_replace: NonNegativeInt = 3
    n_group: PositiveInt | None = 8
    topk_group: PositiveInt | None = 4
    routed_scaling_factor: PositiveFloat = 2.5

    @property
    def _head_dim(self) -> int:
        return self.qk_rope_head_dim

    def attention(self, layer: int) -> Latent:
        rope = self.rope()
        return Latent(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            unrotated_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            rope=rope,
            interleaved=bool(self.rope_interleave),
            scale=rope.score_factor() * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5,
            norm=_LATENT_NORM,
        )
