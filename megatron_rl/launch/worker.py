"""A rank's process: its device, its threads, its process group and its actor."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_rl.actor.compat import import_megatron
from megatron_rl.blueprint import Blueprint
from megatron_rl.config import Config
from megatron_rl.hardware import local_device, tune_allocator, usable_cores

INIT_METHOD_VARIABLE = "MEGATRON_RL_INIT_METHOD"


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


class Worker:
    def __init__(self, config: Config) -> None:
        self.ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun() else 1
        self.rank = int(os.environ["RANK"]) if under_torchrun() else 0
        local_ranks = int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun() else 1
        _set_environment(config, one_node=self.ranks == local_ranks)
        self.device = local_device(int(os.environ["LOCAL_RANK"]) if under_torchrun() else 0, local_ranks)
        self.node_threads = config.trainer.threads or usable_cores()
        self._threads = max(1, self.node_threads // local_ranks)
        self.timeout = timedelta(seconds=config.parallel.timeout_seconds)
        self._actor: Any = None
        torch.set_num_threads(self.node_threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        else:
            tune_allocator()

    def connect(self) -> None:
        import_megatron(self.device)
        if dist.is_initialized():
            return
        meeting: dict[str, Any] = {"store": dist.HashStore()}
        if self.ranks > 1:
            meeting = {"init_method": os.environ.get(INIT_METHOD_VARIABLE, "env://")}
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rank=self.rank, world_size=self.ranks, timeout=self.timeout, **meeting)

    def disconnect(self) -> None:
        self._actor = None
        if dist.is_initialized():
            dist.destroy_process_group()

    def execute(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call the actor on this rank's share of the cores. Between calls, the driver has them all."""
        torch.set_num_threads(self._threads)
        try:
            return self._start(*arguments) if method == "start" else getattr(self._actor, method)(*arguments)
        finally:
            torch.set_num_threads(self.node_threads)

    def _start(self, blueprint: Blueprint) -> None:
        self.connect()
        from megatron_rl.actor.actor import Actor

        self._actor = None
        self._actor = Actor(blueprint, self.device)


def _set_environment(config: Config, one_node: bool) -> None:
    """These are read when CUDA or a process group starts. What the user has set wins."""
    if config.parallel.tp > 1 or config.parallel.cp > 1:
        # Megatron overlaps communication with compute by launch order, which holds only with one queue.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if one_node:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
