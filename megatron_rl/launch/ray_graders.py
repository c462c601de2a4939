"""Grader processes on every node of a Ray cluster. An actor on each looks after its own."""

import asyncio
import signal
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megatron_rl.config import Config
from megatron_rl.rewards.marking import Job, Mark
from megatron_rl.rewards.workers import LocalWorkers


class RayWorkers:
    def __init__(self, config: Config) -> None:
        # A head node without CPUs is one that its owner wants left alone.
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        actor: Any = ray.remote(LocalWorkers)
        # If its node is lost, Ray starts the actor again on another.
        options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 2}
        self._actors = [
            actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True), **options).remote(config)
            for node in nodes
        ]
        self._seats: asyncio.Queue[Any] = asyncio.Queue()

    async def prepare(self, graders: Sequence[str]) -> list[str]:
        await asyncio.gather(*(actor.__ray_call__.remote(_leave_signals_to_the_driver) for actor in self._actors))
        seats = [[actor] * await actor.count.remote() for actor in self._actors]
        for seat in filter(None, chain(*zip_longest(*seats))):
            self._seats.put_nowait(seat)
        faults = await asyncio.gather(*(actor.prepare.remote(graders) for actor in self._actors))
        return list(dict.fromkeys(chain(*faults)))

    async def mark(self, job: Job) -> Mark:
        actor = await self._seats.get()
        try:
            mark: Mark = await actor.mark.remote(job)
        except ray.exceptions.RayError as error:
            return Mark(0.0, error=f"its node was lost: {str(error).strip().splitlines()[-1]}")
        finally:
            self._seats.put_nowait(actor)
        return mark

    async def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)  # Its processes end with it.


def _leave_signals_to_the_driver(_: LocalWorkers) -> None:
    """Slurm sends SIGUSR1 to all. An async actor runs outside the main thread, where `signal` cannot be used."""
    import ctypes

    ctypes.CDLL(None).signal(signal.SIGUSR1, ctypes.c_void_p(signal.SIG_IGN))
