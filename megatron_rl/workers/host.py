"""A process that the driver commands, and that can run SGLang servers on its node."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import psutil
import torch

from megatron_rl.runtime.hardware import visible_gpus
from megatron_rl.utils.cores import usable_cores
from rollout.addresses import is_loopback
from rollout.sglang.process import ServerPlan, ServerProcess


@dataclass(frozen=True)
class HostInfo:
    """Where a host is. GPUs are named as CUDA_VISIBLE_DEVICES names them."""

    address: str
    cores: int
    gpu: str | None = None
    """The GPU that it trains on."""
    spare_gpus: tuple[str, ...] = ()
    """GPUs of this job that no rank trains on."""


class Host:
    def __init__(self, address: str) -> None:
        self._address = address
        self._servers: dict[int, ServerProcess] = {}

    def execute(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """`method` may be dotted, to reach an object that the host holds."""
        return attrgetter(method)(self)(*arguments)

    def probe(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run one of the doctor's checks in this process."""
        return function(self, *arguments)

    def host_info(self) -> HostInfo:
        return HostInfo(self._address, usable_cores(), spare_gpus=visible_gpus())

    def gpu_gib(self) -> float:
        """The memory of the GPU that this host trains on."""
        return torch.cuda.get_device_properties().total_memory / 2**30

    def start_servers(self, plans: dict[int, ServerPlan]) -> dict[int, str]:
        """Start servers, each in place of any that has its number. Returns their URLs without waiting for them."""
        self.stop_servers(plans)
        for number, plan in plans.items():
            self._servers[number] = ServerProcess(plan)
        return {number: self._servers[number].url for number in plans}

    def server_failures(self) -> dict[int, Exception]:
        return {number: failure for number, server in self._servers.items() if (failure := server.failure())}

    def stop_servers(self, numbers: Collection[int] | None = None) -> None:
        """Stop those of these servers that run here, or by default all."""
        for number in list(self._servers):
            if numbers is None or number in numbers:
                self._servers.pop(number).stop()

    def close(self) -> None:
        self.stop_servers()


def use_interface_of(address: str) -> None:
    """Point gloo at this address's interface, and on loopback NCCL too. What the user has set wins."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for library in ("GLOO", "NCCL") if is_loopback(address) else ("GLOO",):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
