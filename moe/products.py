"""Products on weights that are packed for oneDNN, and when torch's grouped kernel applies."""

import torch
import torch.nn.functional as F
from torch import Tensor

_TOO_MANY_GROUPS = 1024


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, where the weight may be one that the embedded engine has packed."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def has_grouped_kernel(rows: Tensor, weight: Tensor) -> bool:
    return rows.is_cuda and rows.dtype == torch.bfloat16 and all(size % 8 == 0 for size in weight.shape[-2:])


def grouped_kernel_obstacle(
    device: torch.device, dtype: torch.dtype, groups: int, widths: tuple[int, ...]
) -> str | None:
    """Why a grouped product would read its groups' sizes on the host, which no CUDA graph can do, or None."""
    if dtype != torch.bfloat16:
        return "torch's grouped kernel for experts needs bf16"
    if any(width % 8 for width in widths) or groups >= _TOO_MANY_GROUPS:
        return f"torch's grouped kernel needs fewer than {_TOO_MANY_GROUPS} experts, with widths that 8 divides"
    # On other GPUs, `grouped_mm` is a loop on the host.
    if torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return "torch's grouped kernel for experts needs a GPU of compute capability 9 or 10"
    return None
