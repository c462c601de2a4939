"""Lets the stock SGLang server run on a CPU without its compiled kernels. No other module knows how that is done."""

import multiprocessing
import os
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

CPU_VARIABLE = "SGLANG_USE_CPU_ENGINE"
SPAWN_VARIABLE = "MEGATRON_RL_SERVER_SPAWNS"
"""When set, a server on a CPU starts its processes as one on a GPU does."""
CPU_DEFAULTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "disable_custom_all_reduce": True,
    "max_total_tokens": 16384,  # Left alone, the cache takes most of the machine's memory.
}


def adapt_to_cpu() -> None:
    """Call before SGLang is imported, in each of its processes."""
    os.environ[CPU_VARIABLE] = "1"
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Compiling needs a C++ toolchain, and minutes.
    # SGLang wants a NUMA node for each rank unless told the cores. Without its kernels it binds nothing anyway.
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(["0"] * 64))
    # Tensor ranks would start NCCL on the CPU if they could load it.
    os.environ.setdefault("SGLANG_NCCL_SO_PATH", os.devnull)
    sys.modules["sgl_kernel"] = _AbsentKernels("sgl_kernel")
    # SGLang spawns for CUDA's sake. Each of its processes then imports it again, which is most of a server's start.
    if sys.platform == "linux" and SPAWN_VARIABLE not in os.environ:
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda method, force=False: None

    import torch

    torch.cuda.synchronize = lambda device=None: None  # Releasing memory calls it in any CUDA build of torch.
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    # The buffer of recorded routes would be pinned through CUDA.
    ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.empty(dims, dtype=dtype)
    fused_moe_native.moe_forward_native = partial(_mix_experts, fused_moe_native.moe_forward_native)


def _mix_experts(plain: Callable[..., Any], layer: Any, hidden: Any, routing: Any, config: Any) -> Any:
    """SGLang's plain-torch experts lack two things that its GPU kernels do: scale gates, and skip other ranks' experts.

    Those are numbered -1. Each choice gets a row of its own, since a row cannot name one stand-in expert twice.
    """
    gates, chosen, logits = routing
    gates = gates * (chosen >= 0) * (config.routed_scaling_factor or 1.0)
    one_each = (gates.reshape(-1, 1), chosen.clamp(min=0).reshape(-1, 1), logits)
    return (
        plain(layer, hidden.repeat_interleave(chosen.shape[1], 0), one_each, config).unflatten(0, chosen.shape).sum(1)
    )


class _AbsentKernels(types.ModuleType):
    """Any kernel can be imported from it. SGLang calls none of them on this path."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"this server setting needs SGLang's {name} kernel, which needs a GPU")

        return refuse
