"""Makes Transformer Engine load the copies of cuDNN, NVRTC and cuRAND that torch has loaded.

By itself it prefers the system's copies, and a second cuDNN of another version fails to load beside torch's.
"""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path

import torch  # noqa: F401  # Importing it loads its CUDA libraries.

_LIBRARIES = ("cudnn", "nvrtc", "curand")
# The other parts need these two, and would look for them on LD_LIBRARY_PATH first if they were not loaded yet.
_CUDNN_PARTS = ("graph", "ops", "*")


def use_torch_cuda_libraries() -> None:
    """Point Transformer Engine at torch's libraries. Call this before importing Megatron, which imports it."""
    if find_spec("transformer_engine") is None:
        return
    for name in _LIBRARIES:
        if library := _loaded_library(name):
            # Transformer Engine searches this folder first. A cluster's modules may have set it to the system's.
            os.environ[f"{name.upper()}_HOME"] = str(library.parent)
    if cudnn := _loaded_library("cudnn"):
        _load_cudnn_parts(cudnn)
        _put_ahead_of_other_cudnn(cudnn.parent)


def _load_cudnn_parts(cudnn: Path) -> None:
    """Load cuDNN's sub-libraries. Transformer Engine links to them without a path, and torch loads them late."""
    version = cudnn.name.removeprefix("libcudnn")
    for pattern in _CUDNN_PARTS:
        for part in cudnn.parent.glob(f"libcudnn_{pattern}{version}"):
            ctypes.CDLL(str(part), mode=ctypes.RTLD_GLOBAL)


def _put_ahead_of_other_cudnn(folder: Path) -> None:
    """Put this folder first on LD_LIBRARY_PATH, where cuDNN's Python front end opens the first cuDNN that it finds."""
    search_path = os.environ.get("LD_LIBRARY_PATH", "")
    with_cudnn = [Path(entry) for entry in search_path.split(os.pathsep) if any(Path(entry).glob("libcudnn.so*"))]
    if with_cudnn and with_cudnn[0] != folder:
        os.environ["LD_LIBRARY_PATH"] = f"{folder}{os.pathsep}{search_path}"


def _loaded_library(name: str) -> Path | None:
    """The file of this library that is mapped into the process."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if path.name.startswith(f"lib{name}.so"):
            return path
    return None
