"""The driver's handle on all ranks."""

from collections.abc import Sequence
from typing import Any, Protocol

from megatron_rl.launch.worker import Worker


class WorkerGroup(Protocol):
    @property
    def local(self) -> Worker:
        """Rank 0, which shares the driver's process."""

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call an actor method on every rank, each with its own arguments, and return the results by rank."""

    def close(self) -> None: ...


class InProcess:
    """A single rank."""

    def __init__(self, local: Worker) -> None:
        self.local = local

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [self.local.execute(method, arguments[0])]

    def close(self) -> None:
        self.local.disconnect()
