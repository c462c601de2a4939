"""Chooses the device, the precision and the thread count, and tunes the CPU allocator."""

import ctypes
import functools
import math
import mmap
import os
import platform
import resource
from pathlib import Path

import psutil
import torch

from megatron_rl.errors import ConfigError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_ALLOCATOR_VARIABLES = ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
_MAX_MARKED_HEAP = 64 << 30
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


@functools.cache
def tune_allocator() -> None:
    """Keep freed memory in the process, in huge pages.

    By default glibc unmaps each large tensor when it is freed, and the next one faults it back in 4 KiB at a time.
    A user who sets glibc's own variables keeps those settings.
    """
    if platform.libc_ver()[0] != "glibc" or any(variable in os.environ for variable in _ALLOCATOR_VARIABLES):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # glibc asks for huge pages only if told to at process start, so grow the heap now and mark it ourselves.
    # That takes address space, not memory. Skip it where address space is rationed.
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY or _overcommit_is_off():
        return
    libc.malloc.restype = ctypes.c_void_p
    size = min(psutil.virtual_memory().total // 2, _MAX_MARKED_HEAP)
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def _overcommit_is_off() -> bool:
    setting = Path("/proc/sys/vm/overcommit_memory")
    return setting.exists() and setting.read_text().strip() == "2"


def _cpu_has_bf16() -> bool:
    # torch's own oneDNN check stays true on plain AVX-512, where bf16 is slower than fp32.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL"
    allowed = any(name in limit.upper() for name in _BF16_INSTRUCTION_SETS)
    return allowed and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
