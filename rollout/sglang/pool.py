"""Keeps track of which SGLang servers work, and replaces a lost one while the others go on.

A server is live, stopped or starting. `client.servers` lists the live ones, so generation and weight syncs see only
those. Only the driver's thread may use a pool, since starting and stopping processes are calls to the ranks.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from moe.errors import EngineError
from rollout.engine import PollInterrupts
from rollout.sglang.client import Client, Server, ServerLostError, UnreachableError
from rollout.sglang.replies import request_body
from rollout.types import Request, Sampling

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_CHECK_SECONDS = 1.0  # A look for dead processes is a call to every rank.
_DEATH_SECONDS = 8.0


class ServerProcesses(Protocol):
    """The processes of servers that this run started."""

    def failures(self) -> dict[int, Exception]:
        """Why each dead server died, by its number."""

    def start(self, numbers: Collection[int]) -> dict[int, Server]:
        """Start these servers. They take a while to answer."""

    def stop(self, number: int) -> None: ...


class ServerPool:
    def __init__(
        self,
        client: Client,
        processes: ServerProcesses | None,
        warm_ups: Sequence[Sampling],
        max_restarts: int,
        replaces_servers: bool,
    ) -> None:
        """Without `processes` the servers are the user's. Those are never stopped or started, only waited for."""
        self._client = client
        self._processes = processes
        self._warm_ups = warm_ups
        self._max_restarts = max_restarts
        self._replaces_servers = replaces_servers
        self._servers = list(client.servers)
        """All servers, by number."""
        self.live = list(range(len(self._servers)))
        """The numbers of `client.servers`."""
        self._stopped: set[int] = set()
        self._starting: dict[int, Future[None]] = {}
        """Each future ends when its server can take weights."""
        self._restarts: Counter[int] = Counter()
        """For each server, since it last took a whole weight sync."""
        self._last_check = 0.0
        self.losses = 0
        if processes:
            self._starting = {number: self._watch_start(number) for number in self.live}
            self._set_live([])

    @property
    def ready(self) -> list[int]:
        """The servers that have started, and wait to be admitted."""
        return [number for number, start in self._starting.items() if start.done() and not start.exception()]

    @property
    def is_starting(self) -> bool:
        return len(self._starting) > len(self.ready)

    def on_live(self, path: str, body: dict[str, Any] | None = None) -> None:
        """Send every live server this request once. Those that turn out to be lost are removed."""
        if not self.live:
            raise ServerLostError("all SGLang servers have been lost")
        failures = self._client.failures_on_all(path, body)
        for failure in failures:
            if not isinstance(failure, ServerLostError):
                raise failure
        self.remove([failure for failure in failures if isinstance(failure, ServerLostError)])

    def remove(self, losses: Sequence[ServerLostError]) -> None:
        """Go on without these servers. Raises the last loss if that leaves none."""
        for loss in losses:
            number = next(number for number in self.live if self._servers[number].url == loss.url)
            cause = self._cause_of(loss, number)
            self._set_live([other for other in self.live if other != number])
            self.losses += 1
            self._stop(number)
            if self._replaces_servers:
                self._plan_restart(number, cause)
            if not self.live:
                raise cause
            if self._processes and self._replaces_servers:
                _log.warning("%s\nReplacing it. The other servers take its requests.", cause)
            else:
                _log.warning("%s\nGoing on without SGLang at %s.", cause, loss.url)

    def start_replacements(self) -> None:
        """Start the stopped servers, and any whose start has failed. This does not wait for them."""
        if self._starting and time.monotonic() - self._last_check > _CHECK_SECONDS:
            self._stop_failed_starts()
            self._last_check = time.monotonic()
        if self._processes and self._stopped:
            for number, server in self._processes.start(sorted(self._stopped)).items():
                self._servers[number] = server
        while self._stopped:
            number = self._stopped.pop()
            self._starting[number] = self._watch_start(number)

    def admit_when_started(self, poll_interrupts: PollInterrupts) -> None:
        """Wait for the servers that are starting, and admit them. Of the user's, only one need return, in less time."""
        if self._processes:
            self._wait_for_all(poll_interrupts)
        else:
            self._wait_for_one(poll_interrupts)
        self.admit_ready()

    def admit_ready(self) -> None:
        """Make live the servers that have started. They need a weight sync before they generate."""
        if ready := self.ready:
            for number in ready:
                del self._starting[number]
            self._set_live(sorted(self.live + ready))

    def note_sync(self) -> None:
        """The live servers have taken a weight sync, which shows that their restarts have worked."""
        for number in self.live:
            del self._restarts[number]

    def _set_live(self, numbers: list[int]) -> None:
        self.live = numbers
        self._client.servers = [self._servers[number] for number in numbers]

    def _stop(self, number: int) -> None:
        """A hung server is killed at once, to free its GPUs."""
        if self._processes:
            self._processes.stop(number)

    def _plan_restart(self, number: int, cause: Exception) -> None:
        if not isinstance(cause, ServerLostError):  # It refused its arguments, and would do so again.
            raise cause
        if self._restarts[number] == self._max_restarts:
            raise EngineError(f"{cause}\nGave up after rollout.max_restarts={self._max_restarts}")
        self._restarts[number] += 1
        self._stopped.add(number)

    def _stop_failed_starts(self) -> None:
        deaths = self._processes.failures() if self._processes else {}
        for number, start in list(self._starting.items()):
            cause = deaths.get(number)
            if cause is None and start.done() and (error := start.exception()):
                if not isinstance(error, ServerLostError):
                    raise error
                cause = self._cause_of(error, number)
            if cause:
                self._starting.pop(number).cancel()
                self._stop(number)
                self._plan_restart(number, cause)
                _log.warning("%s\nStarting it again.", cause)

    def _cause_of(self, loss: ServerLostError, number: int) -> Exception:
        """A dying server drops its connections a little before it exits. Its log says more than they do."""
        deadline = time.monotonic() + _DEATH_SECONDS
        while self._processes and isinstance(loss, UnreachableError) and time.monotonic() < deadline:
            if death := self._processes.failures().get(number):
                return death
            time.sleep(_POLL_SECONDS)
        return loss

    def _wait_for_all(self, poll_interrupts: PollInterrupts) -> None:
        while self.is_starting:
            poll_interrupts()
            time.sleep(_POLL_SECONDS)
            self.start_replacements()

    def _wait_for_one(self, poll_interrupts: PollInterrupts) -> None:
        seconds = self._client.hang_seconds
        deadline = time.monotonic() + seconds
        while not (self.live or self.ready):
            if time.monotonic() > deadline:
                raise ServerLostError(f"no server in rollout.urls came back within rollout.hang_seconds={seconds:g}")
            poll_interrupts()
            time.sleep(_POLL_SECONDS)

    def _watch_start(self, number: int) -> Future[None]:
        server = self._servers[number]
        return self._client.start(self._start_up(server) if self._processes else self._come_back(server))

    async def _start_up(self, server: Server) -> None:
        seconds = self._client.timeout_seconds
        deadline = time.monotonic() + seconds
        while error := await self._why_not_ready(server):
            if time.monotonic() > deadline:
                raise ServerLostError(f"a server was not ready after {seconds:g} s: {error}", server.url)
            await asyncio.sleep(_POLL_SECONDS)
        # A first request compiles kernels, for minutes. The server answers no status request meanwhile.
        for sampling in self._warm_ups:
            await self._client.send(server, "/generate", request_body(Request(np.zeros(1, np.int32), 0), sampling))

    async def _come_back(self, server: Server) -> None:
        while await self._why_not_ready(server):
            await asyncio.sleep(_POLL_SECONDS)

    async def _why_not_ready(self, server: Server) -> EngineError | None:
        try:
            await self._client.send(server, "/ready")
            # A server that had only hung still has the requests that have since gone to others.
            await self._client.send(server, "/abort_request", {"abort_all": True})
            await self._client.send(server, "/server_info")  # One whose scheduler hangs still says that it is ready.
        except EngineError as error:
            return error
        return None
