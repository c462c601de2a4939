"""Qwen3-Next: Qwen's hybrid attention, with routed experts and a gated shared expert."""

from moe.families.qwen_experts import QwenExperts
from moe.families.qwen_hybrid import DELTA, QwenHybrid
from moe.weights import Arrangement


class Qwen3Next(QwenHybrid, QwenExperts):
    class_name = "Qwen3NextForCausalLM"
    model_types = ("qwen3_next",)
    weight_names = QwenHybrid.weight_names | QwenExperts.weight_names
    weight_names |= dict.fromkeys(("delta_q", "delta_k", "delta_v", "delta_gate"), DELTA + "in_proj_qkvz.weight")
    weight_names |= dict.fromkeys(("delta_beta", "delta_decay"), DELTA + "in_proj_ba.weight")

    norm_topk_prob: bool = True

    def arrangements(self) -> dict[str, Arrangement]:
        by_key_head = Arrangement(groups=self.linear_num_key_heads)
        return super().arrangements() | {"delta_q": by_key_head, "delta_beta": by_key_head}
