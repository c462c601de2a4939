"""The driver's handle on all hosts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from megatron_rl.launch.worker import Worker


class WorkerGroup(ABC):
    ranks: int
    hosts: int
    """The trainer's ranks come first. Any hosts after them only run servers."""

    @abstractmethod
    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method on every rank, or on every host, each with its own arguments. Results come in order."""

    @abstractmethod
    def close(self) -> None: ...

    def on_ranks(self, method: str, *arguments: Any) -> list[Any]:
        return self.call(method, [arguments] * self.ranks)

    def on_hosts(self, method: str, *arguments: Any) -> list[Any]:
        return self.call(method, [arguments] * self.hosts)


class InProcess(WorkerGroup):
    ranks = hosts = 1

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [self.worker.execute(method, arguments[0])]

    def close(self) -> None:
        self.worker.close()
