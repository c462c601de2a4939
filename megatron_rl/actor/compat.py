"""Imports stock Megatron-Core, adapted to the CPU where there is no GPU. No other module knows how that is done.

Megatron names CUDA directly. On a CPU, each `megatron.*` module therefore gets a stand-in for its global `torch`, in
which "cuda" means the CPU. No file is patched, and all other code sees the real torch.
"""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import logging
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from unittest import mock

import torch
from packaging.requirements import Requirement
from torch import Tensor

from megatron_rl.actor.cuda_libraries import use_torch_cuda_libraries
from megatron_rl.actor.deepep import import_deepep
from megatron_rl.utils.errors import ConfigError, TrainingError
from megatron_rl.utils.extras import CUBLAS_VERSION, pip_install

MEGATRON_VERSION = "0.19.2"
TORCH_REQUIREMENT = "torch>=2.11,<2.15"
_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros")
_HARMLESS_WARNINGS = (
    "full scope is deprecated",
    "MimoModelConfig is experimental",
    r"`torch.distributed.\w+` is deprecated",
    "`sequence_parallel` is set to `True`, but tensor model parallel size is 1",  # Of experts, with etp=1.
    "The .grad attribute of a Tensor that is not a leaf",
)
_HARMLESS_LOGS = {
    "megatron.core.models.gpt.gpt_model": "IS DEPRECATED",
    "megatron.core.distributed.distributed_data_parallel": "full_param_layout not provided",
    "megatron.core.tensor_parallel.random": "CPU RNG state changed",
    "megatron.core.dist_checkpointing.strategies.torch": "async save is deprecated",
}
_imported_for: str | None = None


def import_megatron(device: torch.device) -> None:
    """Import Megatron for this kind of device. A process can use it on one kind only."""
    global _imported_for
    if _imported_for == device.type:
        return
    if _imported_for or (device.type == "cpu" and "megatron.core" in sys.modules):
        raise RuntimeError(f"Megatron was already imported, so it cannot be set up for {device.type} now")
    found = importlib.metadata.version("megatron-core")
    if found != MEGATRON_VERSION:
        raise ConfigError(f"megatron-core {found} is installed. Run: pip install megatron-core=={MEGATRON_VERSION}")
    if device.type == "cpu":
        _adapt_to_cpu()
    for logger, text in _HARMLESS_LOGS.items():
        logging.getLogger(logger).addFilter(_without(text))
    for text in _HARMLESS_WARNINGS:
        warnings.filterwarnings("ignore", text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # One for each optional NVIDIA library that is absent.
        try:
            use_torch_cuda_libraries()
            import_deepep()
            importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
            importlib.import_module("megatron.core.optimizer")
        # Transformer Engine's shared libraries load here, and a newer torch may have dropped what Megatron uses.
        except (AttributeError, ImportError, OSError) as error:
            raise TrainingError(f"Megatron cannot be imported: {error}{_remedy(str(error).lower())}") from error
    _imported_for = device.type


def _remedy(message: str) -> str:
    """Advice to add to an import error, if torch is unsupported or the message names a library that we know."""
    installed = importlib.metadata.version("torch")
    if not Requirement(TORCH_REQUIREMENT).specifier.contains(installed, prereleases=True):
        return f". It needs another torch than {installed}. Run: {pip_install(TORCH_REQUIREMENT)}"
    if "cublas" in message:
        command = pip_install("--no-deps", f"nvidia-cublas=={CUBLAS_VERSION}")
        return f". Transformer Engine needs a newer cuBLAS than torch installs. Run: {command}"
    if "cudnn" in message:
        return ". Transformer Engine must use the same cuDNN as torch. See docs/install.md"
    return ""


def cuda_means_cpu() -> contextlib.AbstractContextManager[object]:
    """On a CPU, make tensors pass for CUDA's while Megatron builds a model or an optimizer.

    `Tensor.type()` says torch.cuda.FloatTensor and the like, as the optimizers expect. `Tensor.cuda()`, which a
    pipeline with tied embeddings calls, does nothing.
    """
    if _imported_for != "cpu":
        return contextlib.nullcontext()
    real_type = Tensor.type

    def cuda_type(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return mock.patch.multiple(Tensor, type=cuda_type, cuda=lambda tensor: tensor)


def _without(text: str) -> Callable[[logging.LogRecord], bool]:
    """A log filter that drops the records with this text."""
    return lambda record: text not in record.getMessage()


def _adapt_to_cpu() -> None:
    # Megatron prefers these libraries' kernels whenever they import, and they need a GPU.
    for library in ("transformer_engine", "apex", "deep_ep"):
        sys.modules.setdefault(library, None)  # type: ignore[arg-type]
    if importlib.util.find_spec("triton") is None:  # Megatron imports it unconditionally in this one module.
        sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = mock.MagicMock()
    logging.getLogger("torch.utils.cpp_extension").addFilter(_without("No CUDA runtime"))
    sys.meta_path.insert(0, _CpuFinder())


class _CpuFinder(importlib.abc.MetaPathFinder):
    """Has `_CpuLoader` load each of Megatron's modules."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith("megatron.") else None
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _CpuLoader(name, spec.origin)
        return spec


class _CpuLoader(importlib.machinery.SourceFileLoader):
    """Runs a module of Megatron, then replaces its `torch` and the few names that assume a GPU."""

    def exec_module(self, module: types.ModuleType) -> None:
        cpu_torch = _cpu_torch()  # Made before the patch below, which it must not copy.
        name = self.name.removeprefix("megatron.core.")
        names = vars(module)
        # The router for inference, which goes unused, would load Inductor: over a second for each rank.
        uncompiled = mock.patch.object(torch, "compile", lambda function: function)
        with uncompiled if name == "transformer.moe.router" else contextlib.nullcontext():
            super().exec_module(module)
        if names.get("torch") is torch:
            names["torch"] = cpu_torch
        match name:
            case "jit":  # torch.compile would need a C++ compiler, and recompile for each pack length.
                module.disable_jit_fuser()
            case "tensor_parallel.random":  # The original waits for CUDA to start.
                names["_lazy_call"] = lambda callback: callback()
            case "transformer.moe.moe_utils":  # The original converts split sizes only when they come from a GPU.
                names["maybe_move_tensor_to_cpu"] = _split_sizes


def _split_sizes(sizes: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return sizes.numpy() if as_numpy and isinstance(sizes, Tensor) else sizes


class _NoStream:
    """Stands for both streams and events: CPU work is synchronous, so there is nothing to order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, method: str) -> type["_NoStream"]:
        return _NoStream


def _like(module: types.ModuleType, **replacements: Any) -> types.ModuleType:
    """A copy of a module, with some of its names replaced."""
    stand_in = types.ModuleType(module.__name__)
    vars(stand_in).update(vars(module), __getattr__=lambda name: getattr(module, name), **replacements)
    return stand_in


def _cpu_factory(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def _all_gather(outputs: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """An all-gather that takes unequal sizes, which expert-tensor parallelism produces and gloo refuses."""
    if all(output.shape == tensor.shape for output in outputs):
        return torch.distributed.all_gather(outputs, tensor, group=group, async_op=async_op)
    outputs[torch.distributed.get_rank(group)].copy_(tensor)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return _NoStream() if async_op else None


@cache
def _cpu_torch() -> types.ModuleType:
    """The stand-in for torch in which CUDA means the CPU."""
    generator = torch.default_generator

    def random_state(device: Any = None) -> Tensor:
        return generator.get_state()

    cuda = _like(
        torch.cuda,
        **dict.fromkeys(("Event", "Stream", "current_stream", "default_stream", "synchronize"), _NoStream),
        current_device=lambda: _CPU,
        stream=contextlib.nullcontext,
        is_current_stream_capturing=lambda: False,
        default_generators={_CPU: generator},
        manual_seed=generator.manual_seed,
        get_rng_state=random_state,
        random=_like(torch.cuda.random, get_rng_state=random_state),
    )
    factories = {name: _cpu_factory(getattr(torch, name)) for name in _FACTORIES}
    return _like(torch, cuda=cuda, distributed=_like(torch.distributed, all_gather=_all_gather), **factories)
