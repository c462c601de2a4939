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
        self._waiting = 0
        self._with_room = set(range(servers))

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
            self._waiting += len(group)

    def assign(self) -> Iterator[tuple[int, T]]:
        """Pairs of a server and a request, for everything that can start now."""
        for steals in (False, True):
            for server in sorted(self._with_room) if self._waiting else []:
                while self._waiting and server in self._with_room and (self._queues[server] or steals):
                    own = self._queues[server]
                    request = own.popleft() if own else max(self._queues, key=len).pop()
                    self._waiting = self._waiting - 1
                    self.running[server] = self.running[server] + 1
                    if self.running[server] == self._limit:
                        self._with_room.remove(server)
                    yield server, request

    def finish(self, server: int) -> None:
        self.running[server] -= 1
        self._with_room.add(server)

    def _load(self, server: int) -> int:
        return self.running[server] + len(self._queues[server])
