"""Ranks started by torchrun. Rank 0 also drives, and the others wait for its commands.

Commands travel on a gloo group of their own. While the driver is busy, say with a long generation, a thread sends
heartbeats there. So waiting ranks outlast any timeout while the driver lives, and time out if it freezes.
"""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from megatron_rl.utils.errors import RankLostError
from megatron_rl.utils.lifetime import end_with_parent
from megatron_rl.workers.group import WorkerGroup, lost_peer
from megatron_rl.workers.worker import RankPlacement, Worker
from rollout.addresses import LOOPBACK, address_towards

INIT_METHOD_VARIABLE = "MEGATRON_RL_INIT_METHOD"
_HEARTBEAT = "heartbeat"
_STOP = "stop"
_BEATS_PER_TIMEOUT = 5
_LINGER_SECONDS = 5

type _Command = tuple[str, tuple[Any, ...]]


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def placement_from_torchrun() -> RankPlacement:
    """This process's place, as torchrun gave it."""
    end_with_parent()  # A killed torchrun would leave its ranks running.
    ranks = int(os.environ["WORLD_SIZE"])
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    return RankPlacement(
        rank=int(os.environ["RANK"]),
        ranks=ranks,
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_ranks=local_ranks,
        init_method=os.environ.get(INIT_METHOD_VARIABLE, "env://"),
        address=LOOPBACK if ranks == local_ranks else address_towards(os.environ["MASTER_ADDR"]),
    )


class _Channel:
    def __init__(self, worker: Worker) -> None:
        worker.connect()
        self._worker = worker
        self._group: Any = dist.new_group(backend="gloo", timeout=worker.timeout)

    def deliver(self, commands: list[_Command] | None = None) -> _Command:
        received: list[Any] = [None]
        dist.scatter_object_list(received, commands, src=0, group=self._group)
        return received[0]

    def answer(self, result: Any) -> list[Any]:
        if self._worker.placement.rank > 0:
            dist.gather_object(result, dst=0, group=self._group)
            return []
        # Rank 0's own result may hold weights, which must not be pickled.
        results = [None] * self._worker.placement.ranks
        dist.gather_object(None, results, dst=0, group=self._group)
        return [result, *results[1:]]


class TorchrunGroup(WorkerGroup):
    def __init__(self, local: Worker) -> None:
        self._local = local
        self.ranks = local.placement.ranks
        self.hosts = self.ranks
        self._channel = _Channel(local)
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._heartbeats = threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True)
        self._heartbeats.start()

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        with self._lock, self._unusable_on_failure(), _naming_lost_ranks(self._local):
            self._channel.deliver([(method, ()), *((method, each) for each in arguments[1:])])
            return self._channel.answer(self._local.execute(method, arguments[0]))

    def close(self) -> None:
        self._over.set()
        self._heartbeats.join()
        # After a failed call the others may be inside a collective. torchrun ends them when this process exits.
        if self.is_usable:
            self._announce(_STOP)
            self._local.close()

    def _announce(self, word: str) -> None:
        with suppress(RuntimeError):  # A rank is gone. The next call, if there is one, says so.
            self._channel.deliver([(word, ())] * self.ranks)

    def _send_heartbeats(self) -> None:
        while not self._over.wait(self._local.timeout.total_seconds() / _BEATS_PER_TIMEOUT):
            with self._lock:
                if self.is_usable:
                    self._announce(_HEARTBEAT)


def serve(worker: Worker) -> None:
    """What ranks other than 0 do, until the driver stops them."""
    # Signals reach every rank, and the driver needs them all alive to save.
    with worker.signals, _naming_lost_ranks(worker):
        channel = _Channel(worker)
        while True:
            method, arguments = channel.deliver()
            if method == _STOP:
                break
            if method != _HEARTBEAT:
                channel.answer(worker.execute(method, arguments))
    worker.close()


@contextmanager
def _naming_lost_ranks(worker: Worker) -> Iterator[None]:
    """A rank that only lost a peer waits a moment, so that torchrun reports the peer as the first to fail."""
    try:
        yield
    except RuntimeError as error:
        if not (reason := lost_peer(error)):
            raise
        time.sleep(_LINGER_SECONDS)
        raise RankLostError(
            f"rank {worker.placement.rank} lost another rank, which died or did not answer within "
            f"parallel.timeout_seconds. torchrun's report on that rank's node names it and the cause. ({reason})"
        ) from None
