"""Our kernels for GPUs. Each reads its inputs once, computes in fp32, and rounds once as it writes.

Triton is missing from some CPU builds of torch, so import a kernel's module only where `runs_on` says yes.
"""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor


def runs_on(tensor: Tensor) -> bool:
    """Whether the kernels can take this tensor. Otherwise the caller uses plain torch."""
    return tensor.is_cuda and _can_compile()


@cache
def _can_compile() -> bool:
    """Triton builds its launcher with a C compiler, against Python's headers."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # As Triton chooses.
    has_compiler = any(map(shutil.which, compilers))
    return bool(find_spec("triton") and has_compiler and Path(sysconfig.get_path("include"), "Python.h").exists())
