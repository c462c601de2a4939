"""Chooses the device, the precision and the thread count, and tunes the CPU allocator."""

import ctypes
import math
import os
import platform
from pathlib import Path

import psutil
import torch

from megatron_rl.errors import ConfigError

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_HEAP_GROWTH_BYTES = 256 << 20
_BF16_INSTRUCTION_SETS = ("BF16", "FP16", "AMX", "AVX10", "ALL", "DEFAULT")


def local_device(local_rank: int = 0, ranks: int = 1) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if ranks > (gpus := torch.cuda.device_count()):
        raise ConfigError(
            f"{ranks} ranks were started on a node with {gpus} GPUs. "
            f"Start at most {gpus}, or set CUDA_VISIBLE_DEVICES to nothing to run on the CPU"
        )
    return torch.device("cuda", local_rank)


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where the hardware has it: emulated bf16 is over ten times slower than fp32."""
    if setting == "auto":
        native = torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else _cpu_has_bf16()
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16 if setting == "bfloat16" else torch.float32


def usable_cores() -> int:
    """Physical cores, less what the affinity mask or a container's quota withholds."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota_file = Path("/sys/fs/cgroup/cpu.max")
    if quota_file.exists():
        quota, period = quota_file.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def tune_allocator() -> None:
    """Keep freed memory in the process. By default glibc unmaps each large tensor, and the next faults it in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    settings = {
        "MALLOC_MMAP_MAX_": (_M_MMAP_MAX, 0),
        "MALLOC_TRIM_THRESHOLD_": (_M_TRIM_THRESHOLD, -1),
        "MALLOC_TOP_PAD_": (_M_TOP_PAD, _HEAP_GROWTH_BYTES),
    }
    for variable, setting in settings.items():
        if variable not in os.environ:
            mallopt(*setting)


def _cpu_has_bf16() -> bool:
    # torch's own oneDNN check stays true on plain AVX-512, where bf16 is slower than fp32.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL"
    allowed = any(name in limit.upper() for name in _BF16_INSTRUCTION_SETS)
    return allowed and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
