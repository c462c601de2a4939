"""Chooses how the ranks start."""

import os
from collections.abc import Collection

from megatron_rl.config import Config
from megatron_rl.errors import ConfigError
from megatron_rl.launch.group import InProcess, WorkerGroup
from megatron_rl.launch.ray_cluster import connect_to_ray
from megatron_rl.launch.torchrun import TorchrunGroup, serve, take_seat, under_torchrun
from megatron_rl.launch.worker import Seat, Worker
from megatron_rl.rewards.graders import Graders


def start_workers(config: Config) -> WorkerGroup | None:
    """The driver gets the group. Under torchrun, other ranks serve here until the job ends, and get nothing."""
    launcher = config.launcher
    if launcher.name == "ray":
        if under_torchrun():
            raise ConfigError("launcher.name=ray starts its own ranks. Run it without torchrun")
        connect_to_ray(launcher.address or os.environ.get("RAY_ADDRESS") or None)
        from megatron_rl.launch.ray_group import RayGroup

        return RayGroup(config)
    if launcher.name == "torchrun" and not under_torchrun():
        raise ConfigError("launcher.name=torchrun, but torchrun did not start this process. Use scripts/torchrun.sh")
    seat = take_seat() if under_torchrun() else Seat()
    if launcher.workers not in (1, seat.ranks):
        raise ConfigError(
            f"launcher.workers is {launcher.workers}, but the running ranks number {seat.ranks}. "
            "Start that many with torchrun, or set launcher.name=ray"
        )
    worker = Worker(config, seat)
    if seat.rank > 0:
        serve(worker)
        return None
    return TorchrunGroup(worker) if seat.ranks > 1 else InProcess(worker)


def start_graders(config: Config, needed: Collection[str]) -> Graders:
    """Under Ray, which must be connected, they run on every node. Otherwise they run beside the driver."""
    if config.launcher.name != "ray" or not needed:
        return Graders(config, needed)
    from megatron_rl.launch.ray_graders import RayWorkers

    return Graders(config, needed, RayWorkers(config))
