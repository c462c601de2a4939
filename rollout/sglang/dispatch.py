"""Load balancing: decides which replica generates which request.

A replica has a KV cache and a queue of its own. It is a whole server, or one of a server's attention replicas.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched
from operator import attrgetter, itemgetter
from typing import NamedTuple

from more_itertools import map_reduce

_MOST_TOGETHER = 16  # A prompt's prefill costs little beside this many responses, so a wider group spreads.
_FULL_CACHE = 0.9


class Load(NamedTuple):
    """What a replica says of itself."""

    running: int
    queued: int
    cache_use: float
    """The share of its KV cache that the running requests hold."""


@dataclass
class _Replica[T]:
    limit: int
    """The most requests that it is sent, as of its last report."""
    sent: int = 0
    waiting: deque[T] = field(default_factory=deque)
    """The requests that are meant for it, and have not been sent."""
    queued: int = 0
    """The length of its own queue in its last report."""
    stuck: int = 0
    """The length that its queue has kept through two reports. A queue for a prefill is gone sooner."""
    is_lost: bool = False

    @property
    def pressure(self) -> float:
        return (self.sent + len(self.waiting)) / self.limit


class Dispatcher[T]:
    """Holds requests until a replica has room. A replica runs at most `limit`, or fewer if its cache is filling up.

    Requests with the same prompt go to the same replica, for its prefix cache, unless they are many or another replica
    would be idle.
    """

    def __init__(self, replicas: int, limit: int) -> None:
        self._limit = limit
        self._replicas = [_Replica[T](limit) for _ in range(replicas)]
        self._waiting = 0
        self._with_room = set(range(replicas))

    def add(self, requests: Iterable[tuple[Hashable, T]]) -> None:
        """Takes requests, given as pairs of a prompt and a request."""
        groups = map_reduce(requests, itemgetter(0), itemgetter(1))
        self._waiting += sum(len(group) for group in groups.values())
        live = [replica for replica in self._replicas if not replica.is_lost]
        even_load = math.ceil((self._waiting + sum(each.sent for each in live)) / len(live))
        for group in groups.values():
            for part in batched(group, min(even_load, _MOST_TOGETHER)):
                min(live, key=attrgetter("pressure")).waiting.extend(part)

    def assign(self) -> Iterator[tuple[int, T]]:
        """Yields a replica and a request for everything that can start now.

        Replicas first take the requests that are meant for them. Those that still have room then take others' requests.
        """
        if not self._waiting:
            return
        for may_steal in (False, True):
            for number in sorted(self._with_room):
                replica = self._replicas[number]
                while self._waiting and number in self._with_room and (replica.waiting or may_steal):
                    request = replica.waiting.popleft() if replica.waiting else self._steal()
                    self._waiting -= 1
                    replica.sent += 1
                    self._note_room(number)
                    yield number, request

    def finish(self, number: int) -> None:
        replica = self._replicas[number]
        replica.sent -= 1
        if not replica.sent:  # Its cache and its queue are empty, whatever it last said.
            self.report(number, Load(0, 0, 0.0))
        self._note_room(number)

    def remove(self, number: int) -> list[T]:
        """The replica gets no more requests. Returns those that were waiting for it, to be added again."""
        replica = self._replicas[number]
        replica.is_lost = True
        self._note_room(number)
        waiting = list(replica.waiting)
        replica.waiting.clear()
        self._waiting -= len(waiting)
        return waiting

    def report(self, number: int, load: Load) -> None:
        """Limits a replica to as many requests as its cache holds, if they are as long as those that it runs."""
        replica = self._replicas[number]
        replica.stuck = min(replica.queued, load.queued)
        replica.queued = load.queued
        limit = self._limit
        if load.running and load.cache_use:
            limit = min(limit, int(load.running * _FULL_CACHE / load.cache_use))
        if replica.stuck:
            limit = min(limit, load.running)
        replica.limit = max(1, limit)
        self._note_room(number)

    def take_surplus(self, number: int) -> int:
        """How many requests should leave this replica, because they wait there while other replicas have room.

        The answer is then 0 until two more reports have shown a queue.
        """
        replica = self._replicas[number]
        if not replica.stuck:
            return 0
        others = [self._replicas[other] for other in self._with_room - {number}]
        room = sum(other.limit - other.sent for other in others if not other.queued)
        surplus = min(replica.stuck, room, replica.sent // 2)
        if surplus:
            replica.queued = 0
            replica.stuck = 0
        return surplus

    def _steal(self) -> T:
        return max((replica.waiting for replica in self._replicas), key=len).pop()

    def _note_room(self, number: int) -> None:
        replica = self._replicas[number]
        if replica.sent < replica.limit and not replica.is_lost:
            self._with_room.add(number)
        else:
            self._with_room.discard(number)
