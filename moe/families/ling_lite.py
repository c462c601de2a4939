"""Ling-lite and Ring-lite: softmax routing."""

from typing import Annotated

from pydantic import PositiveFloat

from moe.families.base import only
from moe.families.ling import Ling


class LingLite(Ling):
    class_name = "BailingMoeForCausalLM"

    rms_norm_eps: PositiveFloat = 1e-5

    # Ling 2's fields. Under this class name, implementations disagree on whether they count.
    use_qk_norm: Annotated[bool, only(False)] = False
    routed_scaling_factor: Annotated[float, only(1)] = 1.0
    score_function: Annotated[str, only("softmax")] = "softmax"
    n_group: Annotated[int, only(0, 1)] = 1
