"""Grader processes on every node of a Ray cluster. An actor on each looks after its own."""

import asyncio
import logging
import signal
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megatron_rl.config import Config
from megatron_rl.rewards.scoring import GraderJob, Score
from megatron_rl.rewards.workers import LocalGraderPool

_log = logging.getLogger(__name__)
_PLACEMENT_TRIES = 8


class RayGraderPool:
    def __init__(self, config: Config) -> None:
        # A head node without CPUs is one that its owner wants left alone.
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        self._config = config
        self._nodes = nodes
        self._actors: list[Any] = []
        self._seats: asyncio.Queue[Any] = asyncio.Queue()

    async def prepare(self, graders: Sequence[str]) -> list[str]:
        self._actors = await asyncio.gather(*map(self._start_on, self._nodes))
        await asyncio.gather(*(actor.__ray_call__.remote(_leave_signals_to_the_driver) for actor in self._actors))
        seats = [[actor] * await actor.count.remote() for actor in self._actors]
        for seat in filter(None, chain(*zip_longest(*seats))):
            self._seats.put_nowait(seat)
        faults = await asyncio.gather(*(actor.prepare.remote(graders) for actor in self._actors))
        return list(dict.fromkeys(chain(*faults)))

    async def score(self, job: GraderJob) -> Score:
        actor = await self._seats.get()
        try:
            score: Score = await actor.score.remote(job)
        except ray.exceptions.RayError as error:
            return Score(0.0, error=f"its node was lost: {str(error).strip().splitlines()[-1]}")
        finally:
            self._seats.put_nowait(actor)
        return score

    async def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)  # Its processes end with it.

    async def _start_on(self, node: str) -> Any:
        """The affinity is soft, so that the actor outlives its node. Ray then sometimes passes over a live one too."""
        kind: Any = ray.remote(LocalGraderPool)
        strategy = NodeAffinitySchedulingStrategy(node, soft=True)
        start = kind.options(scheduling_strategy=strategy, num_cpus=0, max_restarts=-1, max_task_retries=2).remote
        for _ in range(_PLACEMENT_TRIES):
            actor = start(self._config)
            if await actor.__ray_call__.remote(_own_node) == node:
                return actor
            ray.kill(actor)
        _log.warning("Ray does not place graders on node %s, so they share another node.", node)
        return start(self._config)


def _own_node(_: LocalGraderPool) -> str:
    return ray.get_runtime_context().get_node_id()


def _leave_signals_to_the_driver(_: LocalGraderPool) -> None:
    """Slurm sends SIGUSR1 to all. An async actor runs outside the main thread, where `signal` cannot be used."""
    import ctypes

    ctypes.CDLL(None).signal(signal.SIGUSR1, ctypes.c_void_p(signal.SIG_IGN))
