"""The first check: torch and the project import, the overrides are valid, and a GPU that is there can be used."""

import os
import platform
import shutil
import subprocess

import torch

from megatron_rl.runtime.hardware import Hardware, local_device

from .context import Context, expect
from .task import Task


def describe(context: Context) -> None:
    device = local_device()
    hardware = Hardware.of(device)
    driver = _driver_version()
    context.record(
        device=hardware.name or f"{platform.machine()} CPU",
        on_gpu=hardware.on_gpu,
        native_bf16=hardware.native_bf16,
        transformer_engine=hardware.transformer_engine,
        driver=driver,
        cuda=torch.version.cuda,
    )
    if hardware.on_gpu:
        free, total = torch.cuda.mem_get_info()
        context.record(
            capability="{}.{}".format(*torch.cuda.get_device_capability()),
            gpu_memory_gib=round(total / 2**30, 1),
            gpu_free_gib=round(free / 2**30, 1),
        )
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        # Going on would pass every check on the CPU of a machine whose GPU does not work.
        expect(
            driver is None,
            f"nvidia-smi lists a GPU with driver {driver}, but torch {torch.__version__} cannot use it. "
            "To check the CPU instead, set CUDA_VISIBLE_DEVICES to nothing",
        )
    Task(context).config("run")


def _driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True)
    versions = result.stdout.split()
    return versions[0] if result.returncode == 0 and versions else None
