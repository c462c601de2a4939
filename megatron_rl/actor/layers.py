"""The few modules that we plug into Megatron's layer spec."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_rl.actor.fused import RootMeanSquare


class RMSNorm(nn.RMSNorm):
    """The norm without Transformer Engine. Megatron's own fallback refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        # Makes Megatron sum this gradient over the tensor ranks, each of which saw only some of the tokens.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return RootMeanSquare.apply(x, self.weight, self.eps) if x.is_cpu else super().forward(x)


def scaled_residual(scale: float) -> Callable[..., Callable[..., Tensor]]:
    """Takes the place of Megatron's bias-dropout-add. No supported model has a bias there, and RL uses no dropout."""

    def add(branch: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        return torch.add(residual, branch[0], alpha=scale)

    return lambda training, fused: add
