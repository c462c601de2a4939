"""Chooses the device, the precision and the thread count, and tunes the CPU allocator."""

import ctypes
import functools
import mmap
import os
import platform
import resource
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import psutil
import torch
from packaging.version import Version

from megatron_rl.utils.errors import ConfigError

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_ALLOCATOR_VARIABLES = ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
_MAX_HUGE_PAGE_HEAP = 64 << 30
_BF16_INSTRUCTION_SETS = ("BF16", "FP16", "AMX", "AVX10", "ALL", "DEFAULT")

# With older releases of either, the gated delta rule has given wrong gradients on Hopper, and has crashed on Blackwell.
_FLA_NEEDS = {"fla-core": "0.6.2", "triton": "3.7.1"}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a rank has. The driver may be on another kind of machine."""

    on_gpu: bool
    native_bf16: bool
    transformer_engine: bool = False
    apex: bool = False
    fla: bool = False
    """Whether flash-linear-attention is installed, in a version that can be trusted."""
    threads: int = 1
    name: str = ""
    """The GPU's name. It is empty on a CPU."""

    @classmethod
    def of(cls, device: torch.device, threads: int = 1) -> Self:
        if device.type == "cpu":
            return cls(on_gpu=False, native_bf16=_cpu_has_bf16(), threads=threads)
        return cls(
            on_gpu=True,
            native_bf16=torch.cuda.is_bf16_supported(including_emulation=False),
            transformer_engine=find_spec("transformer_engine") is not None,
            apex=find_spec("fused_weight_gradient_mlp_cuda") is not None,
            fla=_has_sound_fla(),
            threads=threads,
            name=torch.cuda.get_device_name(device),
        )

    @classmethod
    def assumed(cls, on_gpu: bool) -> Self:
        """The best hardware that a rank might have, for machines that cannot be seen from here."""
        return cls(on_gpu=on_gpu, native_bf16=on_gpu, transformer_engine=on_gpu, apex=on_gpu, fla=on_gpu)

    def dtype(self, setting: str) -> torch.dtype:
        """The type for `model.dtype`. `auto` is bf16 only where it is native: emulated, it is over ten times slower."""
        bf16 = self.native_bf16 if setting == "auto" else setting == "bfloat16"
        return torch.bfloat16 if bf16 else torch.float32


def local_device(local_rank: int = 0, ranks: int = 1) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if ranks > gpus:
        raise ConfigError(
            f"{ranks} ranks were started on a node with {gpus} GPUs. "
            f"Start at most {gpus}, or set CUDA_VISIBLE_DEVICES to nothing to run on the CPU"
        )
    return torch.device("cuda", local_rank)


def peak_memory(device: torch.device) -> int:
    """The peak in bytes: on a GPU, of tensors since the last call, and on a CPU, of the process since it started."""
    if device.type != "cuda":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def visible_gpus() -> tuple[str, ...]:
    """Entries for a child process's CUDA_VISIBLE_DEVICES. Counting them does not start CUDA."""
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return tuple(listed.split(",")[:count] if listed else map(str, range(count)))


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
    # glibc asks for huge pages only if told to at process start, so grow the heap now and ask for them ourselves.
    # That takes address space, not memory. Skip it where address space is rationed.
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY or _overcommit_is_off():
        return
    libc.malloc.restype = ctypes.c_void_p
    size = min(psutil.virtual_memory().total // 2, _MAX_HUGE_PAGE_HEAP)
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def _has_sound_fla() -> bool:
    try:
        return all(Version(metadata.version(name)) >= Version(oldest) for name, oldest in _FLA_NEEDS.items())
    except metadata.PackageNotFoundError:
        return False


def _overcommit_is_off() -> bool:
    setting = Path("/proc/sys/vm/overcommit_memory")
    return setting.exists() and setting.read_text().strip() == "2"


def _cpu_has_bf16() -> bool:
    # torch's own oneDNN check stays true on plain AVX-512, where bf16 is slower than fp32.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL"
    allowed = any(name in limit.upper() for name in _BF16_INSTRUCTION_SETS)
    return allowed and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
