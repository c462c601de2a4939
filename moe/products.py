"""When the trainer and the engine use torch's grouped matrix product."""

import torch
from torch import Tensor


def has_grouped_kernel(rows: Tensor, weight: Tensor) -> bool:
    return rows.is_cuda and rows.dtype == torch.bfloat16 and all(size % 8 == 0 for size in weight.shape[-2:])
