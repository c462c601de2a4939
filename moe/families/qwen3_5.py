"""Dense Qwen3.5: Qwen's hybrid attention. It is published with a vision tower, and may be saved without."""

from typing import Any, ClassVar

from moe.families.base import text_config
from moe.families.names import Names, moved
from moe.families.qwen_hybrid import DELTA, QwenHybrid

LANGUAGE_MODEL = "model.language_model"


class Qwen35Text(QwenHybrid):
    class_name = "Qwen3_5ForCausalLM"
    model_types = ("qwen3_5_text",)
    weight_names = QwenHybrid.weight_names | {
        **dict.fromkeys(("delta_q", "delta_k", "delta_v"), DELTA + "in_proj_qkv.weight"),
        "delta_gate": DELTA + "in_proj_z.weight",
        "delta_beta": DELTA + "in_proj_b.weight",
        "delta_decay": DELTA + "in_proj_a.weight",
    }
    other_names: ClassVar[tuple[Names, ...]] = (moved(weight_names, LANGUAGE_MODEL),)

    def rope_section(self) -> dict[str, Any]:
        """Multimodal RoPE gives a token three positions. In text they are equal, which leaves plain RoPE."""
        section = super().rope_section()
        return {key: value for key, value in section.items() if key not in ("mrope_section", "mrope_interleaved")}


class Qwen35(Qwen35Text):
    class_name = "Qwen3_5ForConditionalGeneration"
    weight_names = moved(Qwen35Text.weight_names, LANGUAGE_MODEL)
    other_names = ()

    @classmethod
    def text_fields(cls, config: dict[str, Any]) -> dict[str, Any]:
        return text_config(config, "qwen3_5", tied_by_default=False)
