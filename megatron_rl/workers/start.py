"""Chooses how the ranks start."""

import os
from collections.abc import Collection

from megatron_rl.config import Config
from megatron_rl.environments.live import LiveEnvironments, LocalEnvironments
from megatron_rl.rewards.graders import Graders
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers.group import InProcess, WorkerGroup
from megatron_rl.workers.ray_cluster import connect_to_ray
from megatron_rl.workers.torchrun import TorchrunGroup, placement_from_torchrun, serve, under_torchrun
from megatron_rl.workers.worker import RankPlacement, Worker


def start_workers(config: Config) -> WorkerGroup | None:
    """The driver gets the group. Under torchrun, other ranks serve here until the job ends, and get nothing."""
    launcher = config.launcher
    if launcher.name == "ray":
        if under_torchrun():
            raise ConfigError("launcher.name=ray starts its own ranks. Run it without torchrun")
        connect_to_ray(launcher.address or os.environ.get("RAY_ADDRESS") or None)
        from megatron_rl.workers.ray_group import RayGroup

        return RayGroup(config)
    if launcher.name == "torchrun" and not under_torchrun():
        raise ConfigError(
            "launcher.name=torchrun, but torchrun did not start this process. "
            "Run torchrun --nproc-per-node RANKS -m megatron_rl train CONFIG, or scripts/torchrun.sh in a checkout"
        )
    placement = placement_from_torchrun() if under_torchrun() else RankPlacement()
    if launcher.workers not in (1, placement.ranks):
        raise ConfigError(
            f"launcher.workers is {launcher.workers}, but the running ranks number {placement.ranks}. "
            "Start that many with torchrun, or set launcher.name=ray"
        )
    worker = Worker(config, placement)
    if placement.rank > 0:
        serve(worker)
        return None
    return TorchrunGroup(worker) if placement.ranks > 1 else InProcess(worker)


def start_graders(config: Config, needed: Collection[str]) -> Graders:
    """Under Ray, which must be connected, they run on every node. Otherwise they run beside the driver."""
    if config.launcher.name != "ray" or not needed:
        return Graders(config, needed)
    from megatron_rl.workers.ray_graders import RayGraderPool

    return Graders(config, needed, RayGraderPool(config))


def live_environments(config: Config, seconds: float) -> LiveEnvironments:
    """They run where the graders do. `seconds` is the deadline of one call."""
    if config.launcher.name != "ray":
        return LocalEnvironments(config.environment, seconds)
    from megatron_rl.workers.ray_environments import RayEnvironments

    return RayEnvironments(config.environment, seconds, config.parallel.timeout_seconds)
