"""The embedded engine's matrix products, each by the fastest kernel that takes it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe import cpu_kernels

_TOO_MANY_GROUPS = 1024
# With more rows for each matrix, as in a prefill, reading it takes little of the time and torch's BLAS is faster.
_MOST_ROWS_IN_CPU_KERNEL = 128


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without gradients. On a CPU the weight may be packed for oneDNN, or be bf16 beside fp32 rows."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    if suits_cpu_kernel(rows, weight):
        output = cpu_kernels.grouped_linear(rows, weight)
        return (output if bias is None else output.add_(bias)).to(rows.dtype)
    return F.linear(rows, weight, bias)


def suits_cpu_kernel(rows: Tensor, weight: Tensor, groups: int = 1) -> bool:
    if not cpu_kernels.can_run(weight.device, weight.shape[-1]):
        return False
    # torch is slow at bf16 on the CPUs where a large matrix is not packed, and it cannot mix the two types.
    return weight.dtype == torch.bfloat16 or rows.shape[0] <= groups * _MOST_ROWS_IN_CPU_KERNEL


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
