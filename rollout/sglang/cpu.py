"""Patches that let the stock SGLang server run on a CPU, without its compiled kernels."""

import multiprocessing
import os
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

CPU_VARIABLE = "SGLANG_USE_CPU_ENGINE"
SPAWN_VARIABLE = "MEGATRON_RL_SERVER_SPAWNS"
"""If this is set, a CPU server spawns its processes as a GPU server does, instead of forking them."""
CPU_DEFAULTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "disable_custom_all_reduce": True,
    "max_total_tokens": 16384,  # By default the KV cache takes most of the machine's memory.
}


def adapt_to_cpu() -> None:
    """Applies the patches. Call it in each of the server's processes, before SGLang is imported."""
    os.environ[CPU_VARIABLE] = "1"
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Compiling needs a C++ toolchain, and minutes.
    # SGLang wants a NUMA node for each rank unless told the cores. Without its kernels it binds nothing anyway.
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(["0"] * 64))
    # Tensor-parallel ranks would start NCCL on the CPU if they could load it.
    os.environ.setdefault("SGLANG_NCCL_SO_PATH", os.devnull)
    sys.modules["sgl_kernel"] = _KernelStubs("sgl_kernel")
    # SGLang spawns its processes for CUDA's sake. Each then imports SGLang again, which is most of the startup time.
    if sys.platform == "linux" and SPAWN_VARIABLE not in os.environ:
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda method, force=False: None

    import torch

    torch.cuda.synchronize = lambda device=None: None  # Releasing memory calls it in any CUDA build of torch.
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    # The buffer of recorded routes would be pinned through CUDA.
    ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.empty(dims, dtype=dtype)
    fused_moe_native.moe_forward_native = partial(_moe_forward, fused_moe_native.moe_forward_native)


def _moe_forward(native: Callable[..., Any], layer: Any, hidden: Any, routing: Any, config: Any) -> Any:
    """Wraps SGLang's plain-torch MoE to do two things that its GPU kernels do.

    It scales the gates, and it skips the experts of other ranks, which are numbered -1. Those become expert 0 with a
    gate of 0. A row cannot name one expert twice, so each of a token's choices is computed as a row of its own.
    """
    gates, chosen, logits = routing
    gates = gates * (chosen >= 0) * (config.routed_scaling_factor or 1.0)
    one_per_row = (gates.reshape(-1, 1), chosen.clamp(min=0).reshape(-1, 1), logits)
    outputs = native(layer, hidden.repeat_interleave(chosen.shape[1], 0), one_per_row, config)
    return outputs.unflatten(0, chosen.shape).sum(1)


class _KernelStubs(types.ModuleType):
    """Stands in for `sgl_kernel`. Any kernel can be imported from it, and raises if it is called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"this server setting needs SGLang's {name} kernel, which needs a GPU")

        return refuse
