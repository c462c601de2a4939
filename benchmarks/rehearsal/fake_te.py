"""Imports Transformer Engine's real Python layers over a stand-in for its C++ extension."""

import enum
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch._dynamo  # It looks for ONNX as it is imported, and must not find the stand-in.

from .fake_kernels import KERNELS

FOLDER = Path(sys.prefix, "rehearsal")
"""Where `scripts/setup.sh dev` puts the Python package, without its binaries."""
_UNUSED_LIBRARIES = ("onnx", "onnx.defs", "onnxscript")
_MEMBERS = {
    "DType": "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3",
    "FP8FwdTensors": " ".join(f"GEMM{n}_{role}" for n in "123" for role in ("INPUT", "WEIGHT", "OUTPUT")),
    "FP8BwdTensors": " ".join(f"GRAD_{role}{n}" for n in "123" for role in ("OUTPUT", "INPUT")),
    "NVTE_Fused_Attn_Backend": "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8",
}
"""The enumerations whose members Python lists, or uses as indices."""


class _AnyMember(type):
    """A class or an enumeration of the extension that Python only passes back to it."""

    def __getattr__(cls, name: str) -> int:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return int(getattr(cls, name))


class _Extension(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _AnyMember(name, (), {}) if name[0].isupper() else _missing(name))
        return getattr(self, name)


def _missing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"the rehearsal has no stand-in for Transformer Engine's {name}. Add one to fake_kernels.py")

    return refuse


def import_transformer_engine() -> None:
    if FOLDER.is_dir():
        sys.path.append(str(FOLDER))
    if importlib.util.find_spec("transformer_engine") is None:
        sys.exit("Error: a rehearsal needs Transformer Engine's Python layers. Run: scripts/setup.sh dev")
    extension = _Extension("transformer_engine_torch")
    for name, members in _MEMBERS.items():
        setattr(extension, name, enum.IntEnum(name, members, start=0))
    vars(extension).update(
        KERNELS,
        get_cudnn_version=lambda: 92400,
        get_cublasLt_version=lambda: 130200,
        get_num_cublas_streams=lambda: 4,
        # cuDNN is taken to accept the shapes. Transformer Engine's own checks of the backend still run.
        get_fused_attn_backend=lambda _: (extension.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""),
    )
    sys.modules[extension.__name__] = extension
    sys.modules.update({name: mock.MagicMock() for name in _UNUSED_LIBRARIES})
    sys.modules["transformer_engine.jax"] = None  # type: ignore[assignment]
    # The package loads its binaries in `common`, unless it is being built, and in `load_framework_extension`.
    with mock.patch.dict(os.environ, NVTE_PROJECT_BUILDING="1"):
        with mock.patch.dict(sys.modules, {"transformer_engine.pytorch": None}):
            common = importlib.import_module("transformer_engine.common")
            package = sys.modules["transformer_engine"]
        sys.modules.update({package.__name__: package, common.__name__: common})
    with mock.patch.object(common, "load_framework_extension"):
        importlib.import_module("transformer_engine.pytorch")
    # This module takes `*` from the extension, which leaves out the names that are made on demand.
    vars(sys.modules["transformer_engine.pytorch.cpp_extensions"]).update(__getattr__=extension.__getattr__)
    _describe_delayed_scaling(sys.modules["transformer_engine.pytorch.tensor.float8_tensor"])
    _accept_fake_tensors(sys.modules["transformer_engine.pytorch.attention.dot_product_attention.utils"])


def _describe_delayed_scaling(float8: Any) -> None:
    """Let Python allocate delayed scaling's FP8 tensors, as only C++ can. They are laid out as current scaling's."""
    for method in ("inner_tensor_specs", "storage_metadata"):
        setattr(float8.Float8Quantizer, method, getattr(float8.Float8CurrentScalingQuantizer, method))


def _accept_fake_tensors(attention: Any) -> None:
    """Offer the fused kernels to fake tensors. Transformer Engine wants a type of exactly `torch.Tensor`."""
    choose = attention.get_attention_backend
    attention.get_attention_backend = lambda parameters: choose(replace(parameters, qkv_type=torch.Tensor))
