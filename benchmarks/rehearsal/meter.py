"""Counts what a rank holds in GPU and host memory, and the work that it gives the GPU."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from torch import Tensor, UntypedStorage

_GPU_BLOCK_BYTES = 512


@dataclass
class _Allocation:
    place: str
    """`gpu`, `host` or `pinned`."""
    watcher: weakref.ref[UntypedStorage]
    nbytes: int = 0


class Meter:
    def __init__(self) -> None:
        self.work = Counter[str]()
        """Totals of `operations`, `bytes_moved` and `host_syncs`."""
        self.bytes_by_operation = Counter[str]()
        self.live = Counter[str]()
        """Bytes in `gpu` and in `host` memory."""
        self.peak = Counter[str]()
        self._allocations: dict[int, _Allocation] = {}

    def track(self, tensor: Tensor, pinned: bool = False) -> None:
        """Count the tensor's storage until it is freed. A view adds nothing."""
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self._allocations:
            on_host = "pinned" if pinned else "host"
            place = "gpu" if tensor.is_cuda else on_host
            self._allocations[key] = _Allocation(place, weakref.ref(storage, lambda _: self._free(key)))
        self.resize(storage)

    def resize(self, storage: UntypedStorage) -> None:
        if allocation := self._allocations.get(storage._cdata):
            self._set(allocation, storage.nbytes())

    def launch(self, tensors: Iterable[Tensor], name: str = "other") -> None:
        """Count one GPU operation, which reads or writes each of these tensors once."""
        self.work["operations"] += 1
        moved = sum(map(_distinct_bytes, tensors))
        self.work["bytes_moved"] += moved
        self.bytes_by_operation[name] += moved

    def sync(self) -> None:
        """Count one wait of the host for the GPU."""
        self.work["host_syncs"] += 1

    def _free(self, key: int) -> None:
        self._set(self._allocations.pop(key), 0)

    def _set(self, allocation: _Allocation, nbytes: int) -> None:
        """Set an allocation's size, rounded up as torch's allocators round it."""
        if allocation.place == "gpu":
            nbytes = -(-nbytes // _GPU_BLOCK_BYTES) * _GPU_BLOCK_BYTES
        elif allocation.place == "pinned" and nbytes:
            nbytes = 1 << (nbytes - 1).bit_length()
        memory = "gpu" if allocation.place == "gpu" else "host"
        self.live[memory] += nbytes - allocation.nbytes
        self.peak[memory] = max(self.peak[memory], self.live[memory])
        allocation.nbytes = nbytes


def _distinct_bytes(tensor: Tensor) -> int:
    """The bytes that reading the tensor moves. A broadcast dimension is read once."""
    return tensor.itemsize * prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


METER = Meter()
"""The process's one meter, since a process rehearses one rank."""
