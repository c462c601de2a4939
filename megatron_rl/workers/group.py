"""The driver's handle on all hosts."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from megatron_rl.utils.errors import TrainingError
from megatron_rl.workers.worker import Worker

_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|Timed out waiting|NCCL (communicator|error)|Watchdog")


def lost_peer(error: BaseException) -> str | None:
    """The reason, if a collective failed for want of another rank. torch has no error type for that."""
    return next((line.strip()[:300] for line in str(error).splitlines() if _LOST_PEER.search(line)), None)


class WorkerGroup(ABC):
    ranks: int
    hosts: int
    """The trainer's ranks come first. Any hosts after them only run servers."""
    in_step = True

    @abstractmethod
    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method on every rank, or on every host, each with its own arguments. Results come in order."""

    @abstractmethod
    def close(self) -> None: ...

    def on_ranks(self, method: str, *arguments: Any) -> list[Any]:
        return self.call(method, [arguments] * self.ranks)

    def on_hosts(self, method: str, *arguments: Any) -> list[Any]:
        return self.call(method, [arguments] * self.hosts)

    @contextmanager
    def _keeping_step(self) -> Iterator[None]:
        """Wraps a call on several processes. If it fails, some may still be inside a collective, so none can follow."""
        if not self.in_step:
            raise TrainingError("an earlier call failed, so the ranks are no longer in step")
        self.in_step = False
        yield
        self.in_step = True


class InProcess(WorkerGroup):
    ranks = hosts = 1

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [self.worker.execute(method, arguments[0])]

    def close(self) -> None:
        self.worker.close()
