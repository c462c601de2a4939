"""What Qwen3-Next and Qwen3.5 share: gated delta nets, with gated softmax attention in every fourth layer."""

from pydantic import Field, PositiveInt

from moe.architecture import Norm
from moe.attention import Attention
from moe.families.base import Family
from moe.families.names import LAYER
from moe.gated_delta import GatedDeltaNet
from moe.weights import Arrangement

DELTA = LAYER + "linear_attn."


class QwenHybrid(Family):
    other_layer_types = ("linear_attention",)
    weight_names = Family.weight_names | {
        "q_gate": Family.weight_names["q"],
        **dict.fromkeys(("conv_q", "conv_k", "conv_v"), DELTA + "conv1d.weight"),
        "log_decay_rate": DELTA + "A_log",
        "decay_bias": DELTA + "dt_bias",
        "delta_norm": DELTA + "norm.weight",
        "delta_out": DELTA + "out_proj.weight",
    }

    head_dim: PositiveInt = 256
    partial_rotary_factor: float = Field(default=0.25, gt=0, le=1)
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, zero_centered=True)

    def attention(self, layer: int) -> Attention:
        if not self.has_type(layer, "linear_attention", default=(layer + 1) % self.full_attention_interval > 0):
            return self.grouped_query(layer, qk_norm=self.norm, gated=True)
        return GatedDeltaNet(
            heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            convolution_width=self.linear_conv_kernel_dim,
            norm=Norm(self.rms_norm_eps),
        )

    def arrangements(self) -> dict[str, Arrangement]:
        return {"q": Arrangement(groups=self.num_attention_heads), "conv_q": Arrangement(is_convolution=True)}

    def untrained_modules(self) -> tuple[str, ...]:
        return ("mtp.", "model.visual.")
