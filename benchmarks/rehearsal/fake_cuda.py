"""Makes `torch.cuda` answer as on one kind of GPU."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.utils._pytree import tree_leaves

from megatron_rl.runtime.devices import Device

from .meter import METER

_NOTHING_TO_DO = ("_lazy_init", "empty_cache", "init", "ipc_collect", "reset_peak_memory_stats", "set_device")


class _Stream:
    """Stands for both streams and events. Fake work is done at once, so there is nothing to order."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, method: str) -> type["_Stream"]:
        return _Stream

    def synchronize(self) -> None:
        METER.sync()


def pretend_cuda(device: Device) -> None:
    major, minor = device.capability
    properties = SimpleNamespace(
        name=device.name, major=major, minor=minor, total_memory=int(device.gib * 2**30), multi_processor_count=132
    )
    generator = torch.Generator()
    stream = _Stream()
    answers: dict[str, Any] = {
        **dict.fromkeys(_NOTHING_TO_DO, lambda *_: None),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: properties.name,
        "get_device_capability": lambda device=None: (major, minor),
        "get_device_properties": lambda device=None: properties,
        "is_bf16_supported": lambda including_emulation=True: major >= 8,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: METER.sync(),
        "Stream": _Stream,
        "Event": _Stream,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "_lazy_call": lambda callback, **_: callback(),
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }
    vars(torch.cuda).update(answers)
    vars(torch.cuda.random).update(get_rng_state=answers["get_rng_state"])
    vars(torch.cuda.nvtx).update(range_push=lambda message: 0, range_pop=lambda: 0)
    vars(torch.accelerator).update(is_available=lambda: False)
    # A Triton kernel writes into tensors that its caller has made.
    for launcher in (triton.JITFunction, triton.runtime.Autotuner):
        launcher.run = _launch_triton


def _launch_triton(kernel: Any, *args: Any, **kwargs: Any) -> None:
    tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
    METER.launch(tensors, getattr(kernel, "base_fn", kernel.fn).__name__)
