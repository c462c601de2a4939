"""The trainer's end of a weight sync. The driver builds a sender, and each rank keeps a copy and runs it.

`advance(n)` gathers bucket n while the servers load bucket n - 1. The driver calls it only once they have n - 2.
Two calls of `advance(None)` see the last buckets out.
"""

import base64
import logging
import re
import socket
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from math import prod
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from moe.weights import Bucket, Shape
from rollout.addresses import address_towards, is_loopback, listen

_log = logging.getLogger(__name__)
_DEVICE_ARGUMENT = 6  # Of torch's rebuild_cuda_tensor.


class TensorMetadata(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class BucketMetadata(NamedTuple):
    """What the driver learns of a bucket from one rank."""

    entries: list[TensorMetadata]
    handles: list[str]


def _flatten(bucket: Bucket) -> tuple[list[TensorMetadata], Tensor]:
    # Widest type first, so that each tensor starts on a multiple of its element size.
    ordered = sorted(bucket, key=lambda named: -named[1].itemsize)
    entries = [TensorMetadata(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in ordered]
    return entries, torch.cat([tensor.flatten().view(torch.uint8) for _, tensor in ordered])


def _listen_for(peer: str) -> socket.socket:
    """Left to itself, torch's store would listen on all interfaces."""
    if is_loopback(peer):
        with suppress(OSError):  # Over IPv4, each client of the store asks the name server who 127.0.0.1 is.
            return listen("::1")
    return listen(address_towards(peer))


class GroupSender:
    """Rank 0 broadcasts to all the servers' ranks, in a process group of their own."""

    def __init__(self, server_host: str, server_ranks: int, timeout_seconds: float) -> None:
        self._server_host = server_host
        self._size = 1 + server_ranks
        self._timeout = timedelta(seconds=timeout_seconds)
        self._name = f"weights-{uuid.uuid4().hex}"
        self._group: Any = None
        self._gathered: Tensor | None = None
        self._broadcast: Any = None

    def open(self, device: torch.device, gather: Callable[[int], Bucket]) -> dict[str, Any] | None:
        """Rank 0 returns what a server needs to join."""
        self._gather = gather
        self._backend = "nccl" if device.type == "cuda" else "gloo"
        if dist.get_rank() > 0:
            return None
        listener = _listen_for(self._server_host)
        host, port = listener.getsockname()[:2]
        self._store = dist.TCPStore(
            host, port, self._size, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        rendezvous = {"master_address": host, "master_port": port, "world_size": self._size}
        return rendezvous | {"group_name": self._name, "backend": self._backend}

    def join(self) -> None:
        if dist.get_rank() > 0:
            return
        # The public new_group can only divide the trainer's own ranks. SGLang joins through this same helper.
        c10d = dist.distributed_c10d
        store = dist.PrefixStore(self._name, self._store)
        with _leaving_errors_to_the_driver():
            self._group, _ = c10d._new_process_group_helper(
                self._size, 0, [], self._backend, store, group_name=c10d.GroupName(self._name), timeout=self._timeout
            )
            c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(self._size)}

    def advance(self, number: int | None) -> BucketMetadata | None:
        finished = self._broadcast
        ready = self._gathered
        self._broadcast = None
        self._gathered = None
        with _leaving_errors_to_the_driver():
            if finished is not None:
                finished.wait()
            if ready is not None:
                self._broadcast = dist.broadcast(ready, group=self._group, group_src=0, async_op=True)
        if number is None or not (bucket := self._gather(number)):
            return None
        entries, self._gathered = _flatten(bucket)
        return BucketMetadata(entries, [])

    def close(self) -> None:
        group = self._group
        self._group = None
        self._gathered = None
        self._broadcast = None
        if group is not None:
            if self._backend == "nccl":  # An orderly shutdown would wait for servers that are gone.
                group.abort()
            dist.destroy_process_group(group)


@contextmanager
def _leaving_errors_to_the_driver() -> Iterator[None]:
    """Its request to the server fails too. Raising here would put the ranks out of step, and cost the model."""
    try:
        yield
    except RuntimeError as error:
        _log.warning("The weight sync's process group failed: %s", error)


class SharedMemorySender:
    """Each rank gets the bucket on its own device, and lends it to the server rank there: CUDA IPC, on a GPU."""

    def __init__(self, borrowers: Mapping[int, int]) -> None:
        """`borrowers` counts the server ranks beside each trainer rank."""
        self._borrowers = borrowers
        self._lent: deque[Tensor | None] = deque(maxlen=2)

    def open(self, device: torch.device, gather: Callable[[int], Bucket]) -> None:
        self._device = device
        self._gather = gather
        if device.type == "cpu":  # The default strategy shares only with child processes.
            torch.multiprocessing.set_sharing_strategy("file_system")

    def advance(self, number: int | None) -> BucketMetadata | None:
        if number is None:  # The lent buckets go in turn, once the servers have loaded them.
            self._lent.append(None)
            if self._device.type == "cuda":
                torch.cuda.ipc_collect()
            return None
        bucket = self._gather(number)
        with _without_expandable_segments():
            entries, flat = _flatten(bucket) if bucket else ([], None)
        if dist.get_world_size() > 1:
            message = [entries]
            dist.broadcast_object_list(message, 0)
            [entries] = message
        if flat is None:
            with _without_expandable_segments():
                flat = torch.empty(sum(entry.nbytes for entry in entries), dtype=torch.uint8, device=self._device)
        if dist.get_world_size() > 1:
            dist.broadcast(flat, 0)
        self._lent.append(flat)
        # Each handle counts as one reference, so each borrower needs its own.
        return BucketMetadata(entries, [_lend(entries, flat) for _ in range(self._borrowers.get(dist.get_rank(), 0))])

    def close(self) -> None:
        self._lent.clear()


@contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """Older Linux kernels cannot share those. While they are off, torch reuses none of their free blocks either."""
    settings = torch._C._accelerator_getAllocatorSettings()
    # The whole string goes back each time, since torch resets the options that it does not name.
    without, changes = re.subn(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if changes:
        torch._C._accelerator_setAllocatorSettings(without)
    try:
        yield
    finally:
        if changes:
            torch._C._accelerator_setAllocatorSettings(settings)


def _lend(entries: list[TensorMetadata], flat: Tensor) -> str:
    """A handle, in the form of SGLang's flattened buckets."""
    metadata = []
    start = 0
    for entry in entries:
        span = {"start_idx": start, "end_idx": start + entry.nbytes, "numel": entry.nbytes}
        metadata.append(SimpleNamespace(**entry._asdict(), **span))
        start += entry.nbytes
    # On a CPU several server ranks borrow from one trainer rank, and gpt-oss's loader writes to what it is lent.
    payload = {"flattened_tensor": _ByDeviceId(flat) if flat.is_cuda else flat.clone(), "metadata": metadata}
    return base64.b64encode(ForkingPickler.dumps(payload)).decode()


@dataclass
class _ByDeviceId:
    """Pickles a CUDA tensor with its GPU's UUID, which SGLang accepts. The server numbers its GPUs differently."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, arguments = reduce_tensor(self.tensor)
        gpu = str(torch.cuda.get_device_properties(self.tensor.device).uuid)
        return rebuild, (*arguments[:_DEVICE_ARGUMENT], gpu, *arguments[_DEVICE_ARGUMENT + 1 :])
