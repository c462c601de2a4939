"""Environments on every node of a Ray cluster. One Ray actor on each node runs that node's episodes."""

import asyncio
from typing import Any

import ray

from megatron_rl.config.environment import EnvironmentConfig
from megatron_rl.environments.calls import CallError, Close, EnvironmentStep, Reset, Step
from megatron_rl.environments.live import LocalEnvironments
from megatron_rl.utils.lifetime import end_with_parent
from megatron_rl.utils.signals import unblock_for_user_code
from megatron_rl.workers.ray_nodes import start_on_each_node


class _NodeEnvironments(LocalEnvironments):
    def __init__(self, config: EnvironmentConfig, seconds: float) -> None:
        unblock_for_user_code()
        end_with_parent()  # A frozen actor would not notice that its raylet has gone.
        super().__init__(config, seconds)


class RayEnvironments:
    def __init__(self, config: EnvironmentConfig, seconds: float, hang_seconds: float) -> None:
        self._arguments = config, seconds
        self._hang_seconds = hang_seconds
        self._actors: list[Any] = []

    async def start(self) -> None:
        self._actors = await start_on_each_node(
            _NodeEnvironments, *self._arguments, name="environments", hang_seconds=self._hang_seconds
        )
        await asyncio.gather(*(_result(actor.start.remote()) for actor in self._actors))

    async def reset(self, call: Reset) -> str | None:
        opening: str | None = await _result(self._actor_of(call.episode).reset.remote(call))
        return opening

    async def step(self, call: Step) -> EnvironmentStep:
        step: EnvironmentStep = await _result(self._actor_of(call.episode).step.remote(call))
        return step

    async def close(self, call: Close) -> None:
        await _result(self._actor_of(call.episode).close.remote(call))

    async def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)  # Its processes end with it.

    def _actor_of(self, episode: int) -> Any:
        return self._actors[episode % len(self._actors)]


async def _result(call: Any) -> Any:
    try:
        return await call
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise CallError(f"its node was lost: {str(error).strip().splitlines()[-1]}") from None
