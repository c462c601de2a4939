"""Matrix products that the trainer and the engine choose alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

linear = F.linear


def has_grouped_kernel(rows: Tensor, weight: Tensor) -> bool:
    return rows.is_cuda and rows.dtype == torch.bfloat16 and all(size % 8 == 0 for size in weight.shape[-2:])
