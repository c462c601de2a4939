"""GPUs, by their makers' figures: memory, the peak of dense bf16 products, and compute capability."""

import re
from typing import NamedTuple

from megatron_rl.utils.errors import ConfigError


class Device(NamedTuple):
    name: str
    gib: float
    teraflops: float
    capability: tuple[int, int] = (0, 0)


# A longer name comes before one that it contains.
DEVICES = (
    Device("A100-40GB", 39.5, 312, (8, 0)),
    Device("A100", 79.2, 312, (8, 0)),
    Device("A800-40GB", 39.5, 312, (8, 0)),
    Device("A800", 79.2, 312, (8, 0)),
    Device("H100-PCIe", 79.2, 756, (9, 0)),
    Device("H100-NVL", 93.1, 835, (9, 0)),
    Device("H100", 79.2, 989, (9, 0)),
    Device("H800-PCIe", 79.2, 756, (9, 0)),
    Device("H800", 79.2, 989, (9, 0)),
    Device("H200-NVL", 139.8, 835, (9, 0)),
    Device("H200", 139.8, 989, (9, 0)),
    Device("H20", 95.0, 148, (9, 0)),
    Device("B200", 178.4, 2250, (10, 0)),
    Device("B300", 267.7, 2250, (10, 3)),
    Device("L40S", 44.4, 362, (8, 9)),
)
KNOWN_GPUS = ", ".join(device.name for device in DEVICES)
"""Their names, for a message."""
USUAL_GPU = "H100"
"""The GPU that is planned for when a config names none."""


def find_device(name: str) -> Device | None:
    """The GPU with a name that CUDA reports or that a user types, if it is in the table."""
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    return next((device for device in DEVICES if set(device.name.lower().split("-")) <= words), None)


def known_device(name: str) -> Device:
    """`find_device`, where an unknown name is an error."""
    if device := find_device(name):
        return device
    raise ConfigError(f"the GPU {name} is none of {KNOWN_GPUS}")
