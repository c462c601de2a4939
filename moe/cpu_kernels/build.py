"""Compiles the kernels when they are first needed. That takes under a second, so nothing is kept on disk."""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

_log = logging.getLogger(__name__)
_VECTORS = {"AVX2": (8, ["-mavx2", "-mfma"]), "AVX512": (16, ["-mavx512f", "-mfma"])}
"""For each of torch's CPU capabilities, the floats in a vector and the compiler's flags."""


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    lanes: int
    """The floats in a vector. The kernels take only widths that this divides."""


@cache
def library() -> Library | None:
    """The kernels for this CPU, if it has them and they compile."""
    if (capability := torch.backends.cpu.get_cpu_capability()) not in _VECTORS:
        return None
    try:
        return compile_library(*_VECTORS[capability])
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        _log.warning(
            "The embedded engine decodes without its CPU kernels, which is slower. They need a C compiler with OpenMP, "
            "such as gcc, as `cc` or in $CC, and a $TMPDIR that has room and lets programs run: %s",
            getattr(error, "stderr", None) or error,
        )
        return None


def compile_library(lanes: int, flags: list[str]) -> Library:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    sources = sorted(Path(__file__).parent.glob("*.c"))
    # On NFS, the folder cannot be removed while the library is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        target = f"{folder}/kernels.so"
        options = ["-O2", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", f"-DLANES={lanes}", *flags]
        command = [*compiler, *options, *map(str, sources), "-lm", "-o", target]
        subprocess.run(command, capture_output=True, text=True, check=True)
        functions = ctypes.CDLL(target)
    # On these CPUs, addresses and sizes are passed alike.
    functions.grouped_linear.argtypes = 10 * [ctypes.c_int64]
    functions.decode_attention.argtypes = 19 * [ctypes.c_int64] + [ctypes.c_double]
    functions.rms_norm.argtypes = 5 * [ctypes.c_int64] + [ctypes.c_double]
    return Library(functions, lanes)
