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
        return self.head_products(hidden, weight).float()

    def head_products(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """The logits in the type that the product has: fp32 with `fp32_head`, and otherwise the model's."""
        if not self.fp32_head or weight.dtype == torch.float32:
            return hidden @ weight.T
        if hidden.is_cuda:
            return torch.mm(hidden, weight.T, out_dtype=torch.float32)
        return hidden.float() @ weight.float().T
