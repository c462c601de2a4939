"""Ling-lite and Ring-lite: softmax routing."""

from pydantic import Field, PositiveFloat

from moe.families.ling import Ling


class LingLite(Ling):
    class_name = "BailingMoeForCausalLM"

    rms_norm_eps: PositiveFloat = 1e-5

    # Ling 2's fields. Under this class name, implementations disagree on whether they count.
    use_qk_norm: bool = Field(default=False, le=False)
    routed_scaling_factor: float = Field(default=1.0, ge=1, le=1)
    score_function: str = Field(default="softmax", pattern="^softmax$")
    n_group: int = Field(default=1, le=1)
