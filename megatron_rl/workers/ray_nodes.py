"""The nodes of a Ray cluster: how much of a server each holds, and an actor on each for work that only needs CPUs."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.runtime.layout import cpu_server_nodes, server_gpus_per_node
from megatron_rl.utils.signals import ignore_slurms_warning
from megatron_rl.workers.ray_watchdog import kill_when_silent

_log = logging.getLogger(__name__)
_PLACEMENT_TRIES = 8
_MOST_CALLS = 1_000_000  # The caller sets the real limit.


def _usable_nodes() -> list[dict[str, Any]]:
    """A head node without CPUs is one that its owner wants left alone."""
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def server_ranks_per_node(rollout: RolloutConfig) -> int:
    """How many of an SGLang server's ranks share a node of this cluster."""
    nodes = _usable_nodes()
    if gpus := max((int(node["Resources"].get("GPU", 0)) for node in nodes), default=0):
        return server_gpus_per_node(rollout.tp, gpus)
    return rollout.tp // cpu_server_nodes(rollout, len(nodes))


async def start_on_each_node(kind: type, *arguments: Any, name: str, hang_seconds: float) -> list[Any]:
    """An actor that dies, or is silent for `hang_seconds`, starts again. `name` says what the actors run."""
    nodes = [node["NodeID"] for node in _usable_nodes()]

    def watch(actor: Any) -> asyncio.Task[None]:
        return kill_when_silent(actor, f"The process that runs a node's {name}", hang_seconds, 2 * hang_seconds)

    actors = await asyncio.gather(*(_start_on(node, kind, arguments, watch) for node in nodes))
    await asyncio.gather(*(actor.__ray_call__.remote(lambda _: ignore_slurms_warning()) for actor in actors))
    return actors


async def _start_on(
    node: str, kind: type, arguments: tuple[Any, ...], watch: Callable[[Any], asyncio.Task[None]]
) -> Any:
    """The affinity is soft, so that the actor outlives its node. Ray then sometimes passes over a live node too."""
    actor_class: Any = ray.remote(kind)
    placed = actor_class.options(
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True),
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=2,
        max_concurrency=_MOST_CALLS,
    )
    for _ in range(_PLACEMENT_TRIES):
        actor = placed.remote(*arguments)
        watchdog = watch(actor)
        if await actor.__ray_call__.remote(_node_id) == node:
            return actor
        watchdog.cancel()
        ray.kill(actor)
    _log.warning("Ray does not place graders or environments on node %s, so they share another node.", node)
    actor = placed.remote(*arguments)
    watch(actor)
    return actor


def _node_id(_: object) -> str:
    return ray.get_runtime_context().get_node_id()
