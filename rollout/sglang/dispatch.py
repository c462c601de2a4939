"""Decides which server generates which request."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import batched


class Dispatcher[T]:
    """Requests with one prompt stay on one server, for its prefix cache, unless another server would sit idle."""

    def __init__(self, servers: int, limit: int) -> None:
        self._limit = limit
        self._queues: list[deque[T]] = [deque() for _ in range(servers)]
        self.running = [0] * servers

    def add(self, requests: Iterable[tuple[Hashable, T]]) -> None:
        """Each request comes after its prompt."""
        groups: dict[Hashable, list[T]] = {}
        for prompt, request in requests:
            groups.setdefault(prompt, []).append(request)
        servers = range(len(self._queues))
        fair_share = -(-(sum(map(len, groups.values())) + sum(map(self._load, servers))) // len(servers))
        for group in groups.values():
            for part in batched(group, fair_share):
                self._queues[min(servers, key=self._load)].extend(part)

    def assign(self) -> Iterator[tuple[int, T]]:
        """Pairs of a server and a request, for everything that can start now."""
        for server, queue in enumerate(self._queues):
            while self.running[server] < self._limit and queue:
                self.running[server] += 1
                yield server, queue.popleft()
        for server in range(len(self._queues)):
            while self.running[server] < self._limit and (longest := max(self._queues, key=len)):
                self.running[server] += 1
                yield server, longest.pop()

    def finish(self, server: int) -> None:
        self.running[server] -= 1

    def _load(self, server: int) -> int:
        return self.running[server] + len(self._queues[server])
