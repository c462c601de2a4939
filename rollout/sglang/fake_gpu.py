"""Makes SGLang believe that this machine has GPUs of a given type, so that it picks the settings that it would there.

SGLang makes many of its choices as its modules are imported, so torch itself is patched. No kernel can run.
"""

import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

# The CPU install lacks these, and in the GPU install they need a driver.
_GPU_LIBRARIES = (
    "cuda",
    "cutlass",
    "deep_ep",
    "deep_gemm",
    "flash_attn",
    "flashinfer",
    "quack",
    "sgl_kernel",
    "tilelang",
    "torch_memory_saver",
)
_CUDA_VERSION = "13.0"


class Gpu(NamedTuple):
    name: str
    gib: float
    capability: tuple[int, int]


def pretend_to_have(gpu: Gpu) -> None:
    """Patches torch, and replaces the GPU libraries with stubs. Call it before SGLang is imported."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # Otherwise importing tvm_ffi may compile a bridge to CUDA.
    sys.meta_path.insert(0, _StubFinder())
    import torch

    major, minor = gpu.capability
    size = int(gpu.gib * 2**30)
    properties = SimpleNamespace(name=gpu.name, major=major, minor=minor, total_memory=size, multi_processor_count=132)
    answers = {
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "get_device_name": gpu.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (size, size),
        "set_device": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    for name in ("Event", "Stream"):
        setattr(torch.cuda, name, _FakeStream)
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
    sys.modules["pynvml"] = None  # type: ignore[assignment]  # It would describe any GPU that is really here.
    from sglang.srt.utils import common

    common.get_nvgpu_memory_capacity = lambda: gpu.gib * 1024


class _FakeStream:
    """Stands in for a CUDA stream or event. Layers create them when they are built, but use them only to compute."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _stub_attribute(owner: object, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Stub(name, (), {})


class _Stub(type):
    """Stands in for anything in a GPU library.

    Each stub is a class, so it can be subclassed or given to `isinstance`.
    """

    __getattr__ = _stub_attribute

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return mock.MagicMock()

    def __getitem__(cls, item: Any) -> Any:
        return cls


class _StubFinder(MetaPathFinder, Loader):
    """An import hook that gives a stub for each of the GPU libraries and their submodules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in _GPU_LIBRARIES else None

    def exec_module(self, module: ModuleType) -> None:
        """Lets anything be imported from the module."""
        vars(module)["__getattr__"] = partial(_stub_attribute, module)
