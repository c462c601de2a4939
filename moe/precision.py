"""Where a bf16 model computes in fp32. The trainer and the engine must round alike."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Precision:
    fp32_router: bool = True
    fp32_head: bool = False

    def head_logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """The logits, as an fp32 tensor. With `fp32_head`, their values were never rounded to the model's type."""
        if not self.fp32_head or weight.dtype == torch.float32:
            return (hidden @ weight.T).float()
        if hidden.is_cuda:
            return torch.mm(hidden, weight.T, out_dtype=torch.float32)
        return hidden.float() @ weight.float().T
