"""Load balancing: decides which server generates which request."""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import batched
from operator import itemgetter

from more_itertools import map_reduce


class Dispatcher[T]:
    """Queues requests for servers, each of which runs at most `limit` at a time.

    Requests with the same prompt go to the same server, for its prefix cache, unless another server would be idle.
    """

    def __init__(self, servers: int, limit: int) -> None:
        self._limit = limit
        self._queues: list[deque[T]] = [deque() for _ in range(servers)]
        self.running = [0] * servers
        self._waiting = 0
        self._with_room = set(range(servers))

    def add(self, requests: Iterable[tuple[Hashable, T]]) -> None:
        """Queues requests, given as pairs of a prompt and a request."""
        groups = map_reduce(requests, itemgetter(0), itemgetter(1))
        servers = range(len(self._queues))
        self._waiting += sum(len(group) for group in groups.values())
        # A group is split only if it is larger than one server's part of all the work.
        even_load = math.ceil((self._waiting + sum(self.running)) / len(servers))
        for group in groups.values():
            for part in batched(group, even_load):
                self._queues[min(servers, key=self._load)].extend(part)

    def assign(self) -> Iterator[tuple[int, T]]:
        """Yields a server and a request for everything that can start now.

        Servers first take from their own queues. Those that still have room then steal from the longest queue.
        """
        if not self._waiting:
            return
        for may_steal in (False, True):
            for server in sorted(self._with_room):
                queue = self._queues[server]
                while self._waiting and server in self._with_room and (queue or may_steal):
                    request = queue.popleft() if queue else max(self._queues, key=len).pop()
                    self._waiting -= 1
                    self.running[server] += 1
                    if self.running[server] == self._limit:
                        self._with_room.remove(server)
                    yield server, request

    def finish(self, server: int) -> None:
        self.running[server] -= 1
        self._with_room.add(server)

    def _load(self, server: int) -> int:
        return self.running[server] + len(self._queues[server])
