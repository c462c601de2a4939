"""A stand-in for NVIDIA's driver. Autograd asks it about the GPUs from C++, where Python can patch nothing."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCE = """
signed char gpus = 0;
signed char device_count(void) __asm__("_ZN3c104cuda12device_countEv");
signed char device_count(void) { return gpus; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 0; return 0; }
"""
_GPUS = 8  # As many as torch's device guard for fake tensors reports.


def load_driver() -> None:
    """Build and load the stand-in. Call this before torch is imported. The process can then reach no real GPU."""
    assert "torch" not in sys.modules, "torch has already bound the functions that this replaces"
    if not shutil.which("cc"):
        sys.exit("Error: a rehearsal needs a C compiler, named cc.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", str(path), "-x", "c", "-"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    import torch

    if not torch.backends.cuda.is_built():
        sys.exit("Error: a rehearsal needs a CUDA build of torch, which is the one that scripts/setup.sh installs.")
    torch._C._ensureCUDADeviceGuardSet()  # It acts only while torch counts no GPU.
    ctypes.c_byte.in_dll(library, "gpus").value = _GPUS
