"""Generation on SGLang servers, with one HTTP request for each sample."""

import asyncio
import queue
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from more_itertools import map_reduce

from moe.errors import EngineError
from rollout.engine import Meter, Replies, Usage
from rollout.sglang.client import Client, Server, ServerLostError
from rollout.sglang.dispatch import Dispatcher, Load
from rollout.sglang.replies import ReplyParser, ReplyReader
from rollout.sglang.response import Response
from rollout.types import Completion, Request

_POLL_SECONDS = 0.02  # An episode whose tool has answered waits this long for its next turn.
_ABORT_REPEAT_SECONDS = 0.1
_PROBES_PER_DEADLINE = 4
_ABORT_SECONDS = 10
_LOAD_SECONDS = 1.0
_MOST_LOST_SERVERS = 3  # For one response. It may be what ends them, and must not go round them all.


@dataclass
class SGLangGeneration:
    """One round of generation, from the first request to `pause`.

    The public methods are called by the driver's thread, and the coroutines run in the client's. When a server is lost,
    its requests go to the others.
    """

    client: Client
    parser: ReplyParser
    reply_reader: ReplyReader
    limit: int
    """The most requests that one server runs at a time."""
    meters: Sequence[Meter]
    check_servers: Callable[[], None] = lambda: None
    """Called in each poll by the driver's thread. It should act on `take_losses`."""

    def __post_init__(self) -> None:
        self._servers = servers = list(self.client.servers)
        self._replicas = servers[0].replicas
        """Those of each server. The dispatcher numbers all replicas, server by server."""
        self._dispatcher = Dispatcher[Response](len(servers) * self._replicas, max(1, self.limit // self._replicas))
        self._unfinished: dict[Response, int] = {}
        """The responses that have been started and not returned, each with the replica that had it last."""
        self._running: list[dict[Response, asyncio.Task[None]]] = [{} for _ in servers]
        """For each server, in the order of starting."""
        self._watchers: list[asyncio.Task[None]] = []
        self._replies: queue.SimpleQueue[tuple[Request, Completion]] = queue.SimpleQueue()
        self._lost: set[int] = set()
        self._losses: queue.SimpleQueue[ServerLostError] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._failure_was_raised = False
        self._pausing = False

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.parser.limits.check(request, request.sampling or self.parser.sampling)
        self.client.start(self._add(requests)).result()

    def poll(self, unattended: bool = False) -> Replies:
        """Returns the responses that have finished, after waiting briefly for the first."""
        if not unattended:
            has_failed = self._failure is not None  # Read first, so that the check sees any loss behind the failure.
            self.check_servers()
            if has_failed:
                self.raise_any_failure()
        with suppress(queue.Empty):
            return [self._replies.get(timeout=_POLL_SECONDS), *self._drain()]
        return []

    def raise_any_failure(self) -> None:
        """Raises the first error that ended the generation, but only once."""
        if self._failure and not self._failure_was_raised:
            self._failure_was_raised = True
            raise self._failure

    def take_losses(self) -> list[ServerLostError]:
        """An error for each server that has been lost since the last call."""
        return [self._losses.get() for _ in range(self._losses.qsize())]

    def pause(self) -> Replies:
        """Aborts all requests, and returns their tokens so far.

        It raises no server's failure, so that the tokens from live servers are kept. The engine's next call raises it.
        """
        self.client.start(self._abort()).result()
        return self._drain()

    def _drain(self) -> Replies:
        return [self._replies.get() for _ in range(self._replies.qsize())]

    async def _add(self, requests: Sequence[Request]) -> None:
        if not self._watchers:
            for number in range(len(self._servers)):
                self._watchers.append(asyncio.create_task(self._check_health(number)))
                self._watchers.append(asyncio.create_task(self._follow_load(number)))
        self._queue([Response(request, self.parser, self.client, self.reply_reader) for request in requests])
        self._start_more()

    def _queue(self, responses: Sequence[Response]) -> None:
        if len(self._lost) < len(self._servers):
            self._dispatcher.add((response.request.prompt_ids.tobytes(), response) for response in responses)

    def _start_more(self) -> None:
        if not self._pausing and not self._failure:
            for replica, response in self._dispatcher.assign():
                number = replica // self._replicas
                response.is_interrupted = False
                self._unfinished[response] = replica
                self._running[number][response] = asyncio.create_task(self._run(replica, response))
                self.meters[number].set(len(self._running[number]))

    def _server_of(self, replica: int) -> Server:
        number, own_number = divmod(replica, self._replicas)
        return self._servers[number].replica(own_number)

    async def _run(self, replica: int, response: Response) -> None:
        number = replica // self._replicas
        try:
            await response.generate(self._server_of(replica), self.meters[number])
            if response.done.ending:
                del self._unfinished[response]
                self._replies.put((response.request, response.done))
            elif not self._pausing:
                self._queue([response])
        except ServerLostError as error:
            self._lose(number, error)
        except Exception as error:
            self._failure = self._failure or error
        finally:
            self._running[number].pop(response, None)
            self._dispatcher.finish(replica)
            self.meters[number].set(len(self._running[number]))
            self._start_more()

    def _lose(self, number: int, error: ServerLostError) -> None:
        """The server's responses go on elsewhere, from the tokens that it had returned."""
        if number in self._lost:
            return
        self._lost.add(number)
        self._losses.put(error)
        if len(self._lost) == len(self._servers):
            self._failure = self._failure or error
        responses = []
        for response, task in self._running[number].items():
            task.cancel()
            responses.append(response)
            response.lost_servers += 1
            if response.lost_servers == _MOST_LOST_SERVERS and not self._failure:
                suspect = f"a response to prompt {response.request.number}"
                self._failure = ServerLostError(f"{_MOST_LOST_SERVERS} servers were lost as they generated {suspect}")
        self._running[number].clear()
        self.meters[number].set(0)
        for replica in range(number * self._replicas, (number + 1) * self._replicas):
            responses += self._dispatcher.remove(replica)
        self._queue(responses)
        self._start_more()

    async def _check_health(self, number: int) -> None:
        """Detects a hung server.

        A response may take an hour, but a healthy server answers `/server_info` between batches.
        """
        try:
            while True:
                await asyncio.sleep(self.client.hang_seconds / _PROBES_PER_DEADLINE)
                if self._running[number]:
                    await self.client.send(self._servers[number], "/server_info")
        except ServerLostError as error:
            self._lose(number, error)
        except EngineError as error:
            self._failure = self._failure or error

    async def _follow_load(self, number: int) -> None:
        """Tells the dispatcher how full a server's replicas are. Noticing a failure is left to the health check."""
        while not self._pausing:
            if self._running[number]:
                with suppress(EngineError):
                    reply = await self.client.send(self._servers[number], "/v1/loads?include=core")
                    await self._rebalance(number, _read_loads(reply, self._replicas))
            await asyncio.sleep(_LOAD_SECONDS)

    async def _rebalance(self, number: int, loads: dict[int, Load]) -> None:
        """Requests that wait in a replica's queue are aborted if another has room. They go on there."""
        leaving = []
        for own_number, load in loads.items():
            replica = number * self._replicas + own_number
            self.meters[number].add(Usage(load_reports=1, cache_use=load.cache_use, queued=load.queued))
            self._dispatcher.report(replica, load)
            if surplus := self._dispatcher.take_surplus(replica):
                # SGLang does not say which requests wait. It retracts those with the fewest new tokens first.
                own = [each for each in self._running[number] if self._unfinished[each] == replica and each.can_move]
                leaving += own[-surplus:]
        self._start_more()
        for response in leaving:
            response.is_interrupted = True
        server = self._servers[number]
        await asyncio.gather(
            *(self.client.send(server, "/abort_request", {"rid": each.request_id}) for each in leaving)
        )

    async def _abort(self) -> None:
        self._pausing = True
        for response in self._unfinished:
            response.is_interrupted = True
        live = set(range(len(self._servers))) - self._lost
        aborts = [asyncio.create_task(self._abort_on(number)) for number in live]
        waiting: Collection[asyncio.Task[None]] = aborts
        # A server that stops answering must not hold up a save. Its unreturned tokens are sampled again.
        while waiting:
            work_left = self._work_left()
            _, waiting = await asyncio.wait(waiting, timeout=_ABORT_SECONDS)
            if self._work_left() == work_left:
                break
        tasks = [*self._watchers, *aborts, *(task for running in self._running for task in running.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for response in list(self._unfinished):
            self._return_paused(response)
        for meter in self.meters:
            meter.set(0)

    def _work_left(self) -> int:
        """In a pause, each response must first leave its server, and then be returned."""
        return sum(map(len, self._running)) + len(self._unfinished)

    async def _abort_on(self, number: int) -> None:
        server = self._servers[number]
        # The abort is repeated, since a request that is still on its way arrives after the abort.
        while running := list(self._running[number].values()):
            with suppress(EngineError):
                await self.client.send(server, "/abort_request", {"abort_all": True})
            await asyncio.wait(running, timeout=_ABORT_REPEAT_SECONDS)
        own = [response for response, replica in self._unfinished.items() if replica // self._replicas == number]
        with suppress(EngineError):
            if any(response.lacks_routes for response in own):
                await self.client.send(server, "/server_info")  # Once it answers, no abort is still on its way.
            await asyncio.gather(*map(self._recover_and_return, own), return_exceptions=True)

    async def _recover_and_return(self, response: Response) -> None:
        await response.recover_routes(self._server_of(self._unfinished[response]))
        self._return_paused(response)

    def _return_paused(self, response: Response) -> None:
        del self._unfinished[response]
        if len(response.done.ids):
            self._replies.put((response.request, response.done))


def _read_loads(reply: dict[str, Any], replicas: int) -> dict[int, Load]:
    """By replica. A server that chooses among its replicas itself counts as one."""
    return {
        replica: Load(
            running=sum(each["num_running_reqs"] for each in own),
            queued=sum(each["num_waiting_reqs"] for each in own),
            cache_use=fmean(each["token_usage"] for each in own),
        )
        for replica, own in map_reduce(reply["loads"], lambda each: each["dp_rank"] % replicas).items()
    }
