"""Grader processes on every node of a Ray cluster. One Ray actor on each node runs that node's pool."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain, cycle
from typing import Any

import ray
from more_itertools import roundrobin

from megatron_rl.config import Config
from megatron_rl.rewards.functions import Call
from megatron_rl.rewards.scoring import GraderConfig, GraderJob, Score
from megatron_rl.rewards.signatures import Signature
from megatron_rl.rewards.workers import LocalGraderPool
from megatron_rl.utils.lifetime import end_with_parent
from megatron_rl.utils.signals import unblock_for_user_code
from megatron_rl.workers.ray_nodes import start_on_each_node


class _NodeGraders(LocalGraderPool):
    def __init__(self, config: GraderConfig) -> None:
        unblock_for_user_code()
        end_with_parent()  # A frozen actor would not notice that its raylet has gone.
        super().__init__(config)


class RayGraderPool:
    def __init__(self, config: Config) -> None:
        self._config = GraderConfig.of(config)
        self._hang_seconds = config.parallel.timeout_seconds
        self._actors: list[Any] = []
        self._free_slots: asyncio.Queue[Any] = asyncio.Queue()
        """Holds each actor once for each of its idle workers."""

    async def prepare(self, graders: Sequence[str]) -> list[str]:
        self._actors = await start_on_each_node(
            _NodeGraders, self._config, name="graders", hang_seconds=self._hang_seconds
        )
        self._turns = cycle(self._actors)
        slots = [[actor] * await actor.size.remote() for actor in self._actors]
        for actor in roundrobin(*slots):
            self._free_slots.put_nowait(actor)
        errors = await asyncio.gather(*(actor.prepare.remote(graders) for actor in self._actors))
        return list(dict.fromkeys(chain(*errors)))

    async def signature(self, function: str) -> Signature | str:
        return await self._actors[0].signature.remote(function)

    async def score(self, job: GraderJob) -> Score:
        try:
            async with self._free_worker() as actor:
                return await actor.score.remote(job)
        except ray.exceptions.RayError as error:
            return Score(0.0, error=_lost(error))

    async def call(self, call: Call) -> list[Score]:
        try:
            if call.signature.is_concurrent:  # Its calls need no idle worker, so the nodes take turns.
                return await next(self._turns).call.remote(call)
            async with self._free_worker() as actor:
                return await actor.call.remote(call)
        except ray.exceptions.RayError as error:
            return call.failed(_lost(error))

    async def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)  # Its processes end with it.

    @asynccontextmanager
    async def _free_worker(self) -> AsyncIterator[Any]:
        """The actor of a node that has an idle worker."""
        actor = await self._free_slots.get()
        try:
            yield actor
        finally:
            self._free_slots.put_nowait(actor)


def _lost(error: Exception) -> str:
    return f"its node was lost: {str(error).strip().splitlines()[-1]}"
