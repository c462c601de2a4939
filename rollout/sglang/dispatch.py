"""Decides which server generates which request."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import batched


class Dispatcher:
    """Requests with one prompt stay on one server, for its prefix cache, unless another server would sit idle."""

    def __init__(self, prompts: Sequence[Hashable], servers: int, limit: int) -> None:
        groups: dict[Hashable, list[int]] = {}
        for index, prompt in enumerate(prompts):
            groups.setdefault(prompt, []).append(index)
        self._queues: list[deque[int]] = [deque() for _ in range(servers)]
        self._room = [limit] * servers
        fair_share = -(-len(prompts) // servers)
        for group in groups.values():
            for part in batched(group, fair_share):
                min(self._queues, key=len).extend(part)

    def assign(self) -> Iterator[tuple[int, int]]:
        """Pairs of a server and a request's index, for everything that can start now."""
        for server, queue in enumerate(self._queues):
            while self._room[server] and queue:
                self._room[server] -= 1
                yield server, queue.popleft()
        for server in range(len(self._queues)):
            while self._room[server] and (longest := max(self._queues, key=len)):
                self._room[server] -= 1
                yield server, longest.pop()

    def finish(self, server: int) -> None:
        self._room[server] += 1
