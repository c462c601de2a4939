"""The driver's handle on the job's worker processes, however they were started."""

import re
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_rl.checkpoints import spans
from megatron_rl.checkpoints.files import Manifest, find_damage
from megatron_rl.checkpoints.state import DamagedError
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.checkpoints.tensors import files_of_values
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.utils.errors import TrainingError
from megatron_rl.workers.host import HostInfo
from megatron_rl.workers.worker import Worker
from moe.errors import first_few
from rollout.sglang.process import ServerPlan

_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|Timed out waiting|NCCL (communicator|error)|Watchdog")


def lost_peer(error: BaseException) -> str | None:
    """The reason, if a collective failed for want of another rank. torch has no error type for that."""
    return next((line.strip()[:300] for line in str(error).splitlines() if _LOST_PEER.search(line)), None)


class WorkerGroup(ABC):
    """A launcher implements `call` and `close`. The typed methods call their namesakes in `Worker` or `Host`."""

    ranks: int
    hosts: int
    """The number of processes. The trainer's ranks come first, and any after them only run servers."""
    is_usable = True
    """False after a failed call, when some ranks may still be inside a collective."""

    @abstractmethod
    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method on every rank, or on every host, each with its own arguments. Results come in order."""

    @abstractmethod
    def close(self) -> None: ...

    def on_ranks(self, method: str, *arguments: Any) -> list[Any]:
        return self.call(method, [arguments] * self.ranks)

    def on_hosts(self, method: str, *arguments: Any) -> list[Any]:
        return self.call(method, [arguments] * self.hosts)

    def hardware(self) -> list[Hardware]:
        return self.on_ranks("hardware")

    def host_infos(self) -> list[HostInfo]:
        return self.on_hosts("host_info")

    def gpu_gib(self) -> list[float]:
        return self.on_ranks("gpu_gib")

    def peak_memory(self) -> list[int]:
        return self.on_ranks("peak_memory")

    def stop_signals(self) -> list[int | None]:
        return self.on_ranks("stop_signal")

    def check_with_megatron(self, run_spec: RunSpec) -> None:
        self.on_ranks("check_with_megatron", run_spec)

    def stop_actors(self) -> None:
        self.on_ranks("stop_actor")

    def find_damage(self, checkpoint: Path, manifest: Manifest, known: spans.Findings | None = None) -> list[str]:
        """Each rank checks an equal share of the bytes, leaving out those whose checksums are `known`."""
        known = known or spans.Findings()
        if damage := find_damage(checkpoint, manifest, only_sizes=True):
            return damage
        used, gaps = spans.tile(manifest, known.terms)
        shares = spans.split_evenly(gaps, self.ranks)
        found = spans.Findings.merged(self.call("probe", [(_examine, checkpoint, share) for share in shares]))
        terms = found.terms | {span: known.terms[span] for span in used}
        return found.problems or spans.wrong_checksums(manifest, terms) or known.problems

    @contextmanager
    def verifying(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Wraps the loading of a checkpoint, and then raises DamagedError if any of its bytes is wrong."""
        if checkpoint.is_verified:
            yield
            return
        self.probe_ranks(_start_read_log)
        try:
            yield
        finally:
            logs = self.probe_ranks(_stop_read_log) if self.is_usable else []
        values = files_of_values(checkpoint.header.files)
        if damage := self.find_damage(checkpoint.path, values, spans.Findings.merged(logs)):
            raise DamagedError(first_few(damage))

    def start_servers(self, plans_by_host: Sequence[dict[int, ServerPlan]]) -> dict[int, str]:
        return dict(ChainMap(*self.call("start_servers", [(plans,) for plans in plans_by_host])))

    def server_failures(self) -> dict[int, Exception]:
        return dict(ChainMap(*self.on_hosts("server_failures")))

    def stop_servers(self, numbers: Collection[int] | None = None) -> None:
        self.on_hosts("stop_servers", numbers)

    def start_profiler(self, ranks: Collection[int]) -> None:
        self.call("profiler.start", [(rank in ranks,) for rank in range(self.ranks)])

    def stop_profiler(self, trace_files: Sequence[Path]) -> list[str | None]:
        return self.call("profiler.stop", [(path,) for path in trace_files])

    def probe_ranks[T](self, function: Callable[[Worker], T]) -> list[T]:
        return self.on_ranks("probe", function)

    def probe_hosts[T](self, function: Callable[..., T], *arguments: Any) -> list[T]:
        return self.on_hosts("probe", function, *arguments)

    @contextmanager
    def _unusable_on_failure(self) -> Iterator[None]:
        """Wraps a call on several processes."""
        if not self.is_usable:
            raise TrainingError("an earlier call failed, so the ranks are no longer in step")
        self.is_usable = False
        yield
        self.is_usable = True


def _examine(_: Worker, checkpoint: Path, share: list[spans.Span]) -> spans.Findings:
    return spans.examine(checkpoint, share)


def _start_read_log(_: Worker) -> None:
    spans.read_log.start()


def _stop_read_log(_: Worker) -> spans.Findings:
    return spans.read_log.stop()


class InProcess(WorkerGroup):
    """One rank, in the driver's own process."""

    ranks = 1
    hosts = 1

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [self.worker.execute(method, arguments[0])]

    def close(self) -> None:
        self.worker.close()
