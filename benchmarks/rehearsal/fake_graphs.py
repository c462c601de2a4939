"""Stands in for `torch.cuda.CUDAGraph`, and refuses what a real capture or replay would get wrong."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .fake_tensors import tensors_in
from .meter import METER

aten = torch.ops.aten
_TAKE_MASKS = (aten.index, aten.index_put, aten.index_put_)


class CaptureError(RuntimeError):
    """On a GPU, the capture would fail, or the replay would use memory that is no longer its own."""


class FakeGraph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._used: dict[int, tuple[weakref.ref[UntypedStorage], int, tuple[int, ...]]] = {}
        """For each storage from before the capture that a kernel uses: a reference, its size, and a view's shape."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        kwargs = kwargs or {}
        inputs = list(tensors_in((*args, *kwargs.values())))
        _refuse_host_values(op, args, inputs)
        result = op(*args, **kwargs)
        outputs = list(tensors_in([result]))
        # Kernels take a scalar on the host by value, but a copy of one reads the host's memory.
        is_copy = op.overloadpacket in (aten.copy_, aten._to_copy)
        if len({each.is_cuda for each in (*inputs, *outputs) if each.dim() or is_copy}) > 1:
            raise CaptureError(f"{op} copies between the host and the GPU during a capture")
        return result

    @contextmanager
    def capture(self, pool: Any = None, stream: Any = None, capture_error_mode: str = "global") -> Iterator[None]:
        """As `torch.cuda.graph`. It launches nothing, and the peak of `graphs` is what their pool would keep."""
        METER.sync()
        earlier = dict(METER._allocations)
        outside = METER.peak["gpu"] = METER.live["gpu"]
        with mock.patch.multiple(METER, launch=partial(self._record, earlier), sync=_refuse_sync), self:
            yield
        METER.work["captures"] += 1
        METER.peak["graphs"] = max(METER.peak["graphs"], METER.peak["gpu"] - outside)

    def replay(self) -> None:
        for reference, size, shape in self._used.values():
            storage = reference()
            if storage is None or storage.nbytes() != size:
                raise CaptureError(f"a graph uses a tensor of shape {shape} that has been freed or has moved")
        METER.work["replays"] += 1

    def pool(self) -> None:
        """Fake memory needs no pool."""

    def _record(self, earlier: dict[int, Any], tensors: Iterable[Tensor], name: str = "") -> None:
        """What the capture itself allocates stays in a real graph's pool, and needs no watching."""
        for tensor in tensors:
            if not tensor.is_cuda:
                raise CaptureError("a kernel gets a tensor on the host during a capture")
            storage = tensor.untyped_storage()
            if (allocation := earlier.get(storage._cdata)) and allocation.watcher() is storage:
                self._used[storage._cdata] = (weakref.ref(storage), storage.nbytes(), tuple(tensor.shape))


def _refuse_host_values(op: OpOverload, args: tuple[Any, ...], inputs: list[Tensor]) -> None:
    if not any(each.is_cuda for each in inputs):
        return
    if op.overloadpacket in _TAKE_MASKS:
        depends_on_values = any(index.dtype == torch.bool for index in tensors_in(args[1]))
    else:
        depends_on_values = torch.Tag.dynamic_output_shape in op.tags
    if depends_on_values:
        raise CaptureError(f"{op} has a shape that depends on values during a capture")
    # As torch chooses in `_grouped_mm_cuda`. Its other path copies the offsets to the host.
    if op is aten._grouped_mm.default and torch.cuda.get_device_capability()[0] not in (9, 10):
        raise CaptureError(f"{op} reads its offsets on the host on this GPU")


def _refuse_sync() -> None:
    raise CaptureError("the host waits for the GPU during a capture")


def pretend_graphs() -> None:
    vars(torch.cuda).update(CUDAGraph=FakeGraph, graph=FakeGraph.capture)
