"""Products on weights that are packed for oneDNN, and when torch's grouped kernel applies."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, where the weight may be one that the embedded engine has packed."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def has_grouped_kernel(rows: Tensor, weight: Tensor) -> bool:
    return rows.is_cuda and rows.dtype == torch.bfloat16 and all(size % 8 == 0 for size in weight.shape[-2:])
