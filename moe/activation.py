"""The activations of gated MLPs."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Activation:
    """`function(gate) * (up + offset)`. The defaults give SwiGLU."""

    function: Literal["silu", "gelu_tanh"] = "silu"
    sharpness: float = 1.0
    """The factor inside SiLU's sigmoid."""
    limit: float | None = None
    """The gate projection is clamped from above at this value, and the up projection from both sides."""
    offset: float = 0.0

    @property
    def is_swiglu(self) -> bool:
        return self == SWIGLU

    def of_gate(self, gate: Tensor) -> Tensor:
        if self.function == "gelu_tanh":
            return F.gelu(gate, approximate="tanh")
        return F.silu(gate) if self.sharpness == 1 else gate * torch.sigmoid(self.sharpness * gate)

    def __call__(self, gate_up: Tensor) -> Tensor:
        """The activation, from the gate and up projections side by side."""
        gate, up = gate_up.chunk(2, -1)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
        return self.of_gate(gate) * (up + self.offset if self.offset else up)


SWIGLU = Activation()
