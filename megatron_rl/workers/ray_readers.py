"""Under Ray, an actor beside each server reads its replies, and leaves routes and sampling masks in the object store.

The driver gets tokens as arrays, since parsing a large step's JSON would take it minutes. Of routes and of
a mask's ids it gets only references, and the ranks fetch what they train on.
"""

import asyncio
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megatron_rl.utils.errors import RankLostError, RoutesLostError
from megatron_rl.utils.lifetime import end_with_parent
from megatron_rl.utils.signals import ignore_slurms_warning
from megatron_rl.workers.ray_watchdog import kill_when_silent
from megatron_rl.workers.readers import under_new_id
from moe.errors import EngineError
from rollout.addresses import is_loopback
from rollout.remote_arrays import AnyArray, RemoteArray
from rollout.sglang.client import Client, Server
from rollout.sglang.replies import ParsedReply, ReplyParser, request_reply
from rollout.types import Request

_MOST_REQUESTS = 1_000_000  # The engine sets the real limit.


@dataclass(frozen=True)
class _Stored:
    reference: Any

    def __call__(self) -> np.ndarray:
        try:
            return ray.get(self.reference)
        except ray.exceptions.ObjectLostError:
            raise RoutesLostError(
                "a response's routes or sampling mask were lost with the node or the process that held them"
            ) from None


def _stored(array: AnyArray) -> RemoteArray:
    return RemoteArray((_Stored(ray.put(np.asarray(array))),))


class _ReaderActor:
    def __init__(self, timeout_seconds: float, hang_seconds: float) -> None:
        ignore_slurms_warning()
        end_with_parent()  # A frozen actor would not notice that its raylet has gone.
        self._client = Client([], timeout_seconds, hang_seconds)

    async def request_reply(self, server: Server, request: Request, parser: ReplyParser) -> ParsedReply:
        reply = await asyncio.wrap_future(self._client.start(request_reply(self._client, server, request, parser)))
        if reply.routes is not None:
            reply = replace(reply, routes=_stored(reply.routes))
        if mask := reply.sampling_mask:
            reply = replace(reply, sampling_mask=replace(mask, ids=_stored(mask.ids)))
        return reply


class RayReplyReaders:
    def __init__(self, timeout_seconds: float, hang_seconds: float) -> None:
        self._deadlines = timeout_seconds, hang_seconds
        self._actors: dict[str, Any] = {}
        """By URL. One outlives its server, since it owns the routes that it has stored."""
        self._hold_routes = False

    async def __call__(self, client: Client, server: Server, request: Request, parser: ReplyParser) -> ParsedReply:
        return await self._ask(server, request, parser, may_retry=True)

    async def _ask(self, server: Server, request: Request, parser: ReplyParser, may_retry: bool) -> ParsedReply:
        if server.url not in self._actors:
            options = {"num_cpus": 0, "max_concurrency": _MOST_REQUESTS, "scheduling_strategy": _beside(server)}
            self._actors[server.url] = ray.remote(_ReaderActor).options(**options).remote(*self._deadlines)
            start_seconds, hang_seconds = self._deadlines
            name = f"The process that reads the replies of {server.url}"
            kill_when_silent(self._actors[server.url], name, hang_seconds, start_seconds)
        self._hold_routes |= parser.sampling.routes or parser.sampling.records_mask
        actor = self._actors[server.url]
        call = actor.request_reply.remote(server, request, parser)
        try:
            return await call
        except asyncio.CancelledError:
            ray.cancel(call)  # Or it might reach the server in the middle of a weight sync.
            raise
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, EngineError) else error from None
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
            death = f"the process that reads the replies of {server.url} died"
            if self._hold_routes:
                raise RoutesLostError(f"{death}, with their routes") from None
            if self._actors.get(server.url) is actor:
                del self._actors[server.url]
            if not may_retry:
                raise RankLostError(f"{death}, and so did the next") from None
            return await self._ask(under_new_id(server), request, parser, may_retry=False)  # Nothing was lost with it.


def _beside(server: Server) -> Any:
    host = str(urlsplit(server.url).hostname)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] == host]
    nodes = [ray.get_runtime_context().get_node_id()] if is_loopback(host) else nodes
    return NodeAffinitySchedulingStrategy(nodes[0], soft=False) if nodes else "SPREAD"
