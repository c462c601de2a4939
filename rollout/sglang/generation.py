"""Generation on SGLang servers: one request for each sample, sent from the client's thread."""

import asyncio
import queue
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

import numpy as np

from moe.errors import EngineError
from rollout.engine import Meter, Replies
from rollout.sglang.client import Client, Server
from rollout.sglang.dispatch import Dispatcher
from rollout.sglang.replies import Reader, Terms, request_body
from rollout.types import NO_TOKENS, Completion, Request

_POLL_SECONDS = 0.1


class SGLangGeneration:
    def __init__(
        self,
        client: Client,
        terms: Terms,
        reader: Reader,
        limit: int,
        meters: Sequence[Meter],
        naming_the_cause: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`limit` bounds each server's requests in flight."""
        self._client, self._terms, self._reader, self._meters = client, terms, reader, meters
        self._naming_the_cause = naming_the_cause
        self._dispatcher = Dispatcher[Request](len(client.servers), limit)
        self._tasks: set[asyncio.Task[None]] = set()
        self._replies: queue.SimpleQueue[tuple[Request, Completion]] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._pausing = False

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._terms.check(request, self._reader.sampling)
        self._client.start(self._add(requests)).result()

    def poll(self) -> Replies:
        if self._failure:
            with self._naming_the_cause():
                raise self._failure
        with suppress(queue.Empty):
            return [self._replies.get(timeout=_POLL_SECONDS), *self._drain()]
        return []

    def unattended(self) -> AbstractContextManager[None]:
        return nullcontext()

    def pause(self) -> Replies:
        """It raises nothing: the tokens that live servers hold are worth having, and the next call meets the fault."""
        self._client.start(self._abort()).result()
        return self._drain()

    def _drain(self) -> Replies:
        return [self._replies.get() for _ in range(self._replies.qsize())]

    async def _add(self, requests: Sequence[Request]) -> None:
        self._dispatcher.add((request.prompt_ids.tobytes(), request) for request in requests)
        self._start_more()

    def _start_more(self) -> None:
        if not self._pausing and not self._failure:
            for server, request in self._dispatcher.assign():
                task = asyncio.create_task(self._run(server, request))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        for meter, running in zip(self._meters, self._dispatcher.running, strict=True):
            meter.set(running)

    async def _run(self, server: int, request: Request) -> None:
        try:
            self._replies.put((request, await self._complete(self._client.servers[server], request)))
        except Exception as error:
            self._failure = self._failure or error
        finally:
            self._dispatcher.finish(server)
            self._start_more()

    async def _complete(self, server: Server, request: Request) -> Completion:
        done = NO_TOKENS
        # SGLang always stops at the model's own end token. If that is not one of ours, go on from there.
        while done.ending is None and not self._pausing:
            rest = replace(request, so_far=np.concatenate([request.so_far, done.ids]))
            reply = await self._client.send(server, "/generate", request_body(rest, self._reader.sampling))
            done = done.then(self._reader.read(reply, rest, f"SGLang at {server.url}", self._pausing))
        return done

    async def _abort(self) -> None:
        async def abort(server: Server) -> None:
            with suppress(EngineError):
                await self._client.send(server, "/abort_request", {"abort_all": True})

        self._pausing = True
        # More than once, since a request that is still on its way arrives after the abort.
        while self._tasks:
            busy = zip(self._client.servers, self._dispatcher.running, strict=True)
            await asyncio.gather(*(abort(server) for server, running in busy if running))
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_POLL_SECONDS)
