"""A rank's process: its device, its threads, its process group and its actor."""

import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from megatron_rl.actor.compat import import_megatron
from megatron_rl.actor.kernel_names import take_kernel_names
from megatron_rl.config import Config
from megatron_rl.config.stages import stage_configs
from megatron_rl.runtime.hardware import Hardware, local_device, peak_memory, tune_allocator, visible_gpus
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.utils.cores import usable_cores
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.host import Host, HostInfo, use_interface_of
from megatron_rl.workers.profiler import Profiler
from rollout.addresses import LOOPBACK, is_loopback
from rollout.weight_source import Destinations, WeightSender


@dataclass(frozen=True, kw_only=True)
class RankPlacement:
    """A rank's place in the job."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    init_method: str = "env://"
    address: str = LOOPBACK
    """Where other nodes reach this one."""


class Worker(Host):
    def __init__(self, config: Config, placement: RankPlacement | None = None) -> None:
        placement = placement or RankPlacement()
        self.placement = placement
        super().__init__(placement.address)
        _set_environment(config, placement)
        self.device = local_device(placement.local_rank, placement.local_ranks)
        self._node_threads = config.trainer.threads or usable_cores()
        self.timeout = timedelta(seconds=config.parallel.timeout_seconds)
        self.signals = StopSignals()
        self.profiler = Profiler()
        self.actor: Any = None
        self.sender: WeightSender | None = None
        torch.set_num_threads(self._node_threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        else:
            tune_allocator()

    def execute(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """A call gets this rank's share of the cores. Between calls, a driver in this process has them all."""
        torch.set_num_threads(max(1, self._node_threads // self.placement.local_ranks))
        try:
            return super().execute(method, arguments)
        finally:
            torch.set_num_threads(self._node_threads)

    def hardware(self) -> Hardware:
        return Hardware.of(self.device, self._node_threads)

    def peak_memory(self) -> int:
        return peak_memory(self.device)

    def host_info(self) -> HostInfo:
        gpus = visible_gpus() if self.device.type == "cuda" else ()
        placement = self.placement
        spare = gpus[placement.local_ranks :] if placement.local_rank == 0 else ()
        return HostInfo(placement.address, self._node_threads, gpus[placement.local_rank] if gpus else None, spare)

    def connect(self) -> None:
        """Import Megatron, and join the ranks' process group."""
        import_megatron(self.device)
        if dist.is_initialized():
            return
        placement = self.placement
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        rendezvous: dict[str, Any] = {"init_method": placement.init_method}
        if placement.ranks == 1:
            rendezvous = {"store": dist.HashStore()}
        dist.init_process_group(
            backend, rank=placement.rank, world_size=placement.ranks, timeout=self.timeout, **rendezvous
        )

    def check_with_megatron(self, run_spec: RunSpec) -> None:
        """Let Megatron refuse the settings, before any weight is read."""
        self.connect()
        from megatron_rl.actor.model import transformer_config

        transformer_config(run_spec)

    def start_actor(self, run_spec: RunSpec) -> None:
        self.connect()
        from megatron_rl.actor.actor import Actor

        self._close_actor()
        take_kernel_names()  # They are an earlier actor's.
        self.actor = Actor(run_spec, self.device)

    def attention_kernels(self) -> set[str]:
        """The names of those that have run since the last call."""
        return take_kernel_names()

    def stop_actor(self) -> None:
        """Free the actor's memory for the next stage."""
        self._close_actor()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def stop_signal(self) -> int | None:
        """A scheduler may warn only some of a job's nodes."""
        return self.signals.received

    def open_sender(self, sender: WeightSender, nodes: Sequence[str], destinations: Destinations) -> Any:
        self._close_sender()
        self.sender = sender
        self.actor.plan_sync(nodes, destinations)
        return sender.open(self.device, self.actor.sync_round)

    def close(self) -> None:
        super().close()
        self._close_actor()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _close_actor(self) -> None:
        self._close_sender()
        if self.actor:
            self.actor.close()
        self.actor = None

    def _close_sender(self) -> None:
        if self.sender and dist.is_initialized():
            self.sender.close()
        self.sender = None


def _set_environment(config: Config, placement: RankPlacement) -> None:
    """These are read when CUDA or a process group starts. What the user has set wins."""
    if any(each.parallel.tp > 1 or each.parallel.cp > 1 for each in stage_configs(config)):
        # Megatron overlaps communication with compute by launch order, which holds only with one queue.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if config.rollout.engine == "sglang":
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # SGLang's choice. Both ends of the weight sync must agree.
    servers_are_here = all(is_loopback(str(urlsplit(url).hostname)) for url in config.rollout.urls)
    if not is_loopback(placement.address) or (placement.ranks == placement.local_ranks and servers_are_here):
        use_interface_of(placement.address)
