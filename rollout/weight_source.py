"""What an engine takes its weights from."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from moe.fp8 import FP8
from moe.weights import SCALES_SUFFIX, Bucket, Shape, StoredTensor, scales_shape


class RankLocation(NamedTuple):
    """Where one of the trainer's ranks is."""

    node: str
    pipeline_rank: int


class Destination(NamedTuple):
    """A trainer rank that hands weights to an engine, and the tensors that it needs for that."""

    rank: int
    pipeline_rank: int | None = None
    """If set, it needs only the tensors of this pipeline rank's layers."""
    ep_rank: int = 0
    ep_size: int = 1
    """The routed experts are cut into this many equal ranges, and it needs only the range `ep_rank`."""


type Destinations = tuple[Destination, ...] | None
"""With None, each tensor goes to just one rank, which is one of those that hold it."""


class TensorMetadata(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def fp8_entries(stored: StoredTensor) -> list[TensorMetadata]:
    """A tensor's FP8 values, and then its scales."""
    scales = TensorMetadata(stored.name + SCALES_SUFFIX, torch.float32, scales_shape(stored.shape))
    return [TensorMetadata(stored.name, FP8, stored.shape), scales]


class FlatBucket(NamedTuple):
    """Whole tensors, end to end in one array of bytes. Each starts on a multiple of its element size."""

    entries: list[TensorMetadata]
    data: Tensor

    @classmethod
    def of(cls, bucket: Bucket) -> "FlatBucket":
        """A copy of these tensors, with those of the widest type first."""
        ordered = sorted(bucket, key=lambda named: -named[1].itemsize)
        entries = [TensorMetadata(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in ordered]
        return cls(entries, torch.cat([tensor.flatten().view(torch.uint8) for _, tensor in ordered]))

    def tensors(self) -> Bucket:
        """Views of `data`."""
        spans = zip(self.entries, self.data.split([entry.nbytes for entry in self.entries]), strict=True)
        return [(entry.name, span.view(entry.dtype).view(entry.shape)) for entry, span in spans]


type Allocate = Callable[[int], Tensor]
"""Makes an array of this many bytes on the rank's device."""
type Exchange = Callable[[int, Allocate], FlatBucket]
"""Runs one round of a sync. All ranks must call it together. Each gets its own tensors, which may be none."""


class WeightSender(Protocol):
    """Sends weights straight from the trainer's ranks, so that they need not pass through the driver."""

    def open(self, device: torch.device, exchange: Exchange) -> Any: ...

    def close(self) -> None: ...


class WeightSource(Protocol):
    """A set of weights, as a stream of buckets that can be read again."""

    def __iter__(self) -> Iterator[Bucket]:
        """The buckets, in this process. Their tensors are valid until the next update."""


class Changes(NamedTuple):
    """The tensors that training changes. An engine that holds the other, frozen ones needs only these."""

    weights: WeightSource
    names: Sequence[str]
    frozen_version: str
    """Names the values of the frozen tensors. Another model, or a checkpoint that was loaded, has another name."""


@runtime_checkable
class RankWeights(WeightSource, Protocol):
    """The trainer's current weights, which its ranks can also send themselves."""

    def __len__(self) -> int: ...

    def changes(self) -> Changes | None:
        """None if training changes every tensor."""

    def rank_locations(self) -> list[RankLocation]: ...

    def open_senders(self, sender: WeightSender, destinations: Destinations) -> list[Any]:
        """Give each rank a copy of the sender, in place of any before it, and open it. Results come by rank."""

    def join_senders(self) -> None: ...

    def rounds(self) -> int:
        """The number of rounds in which the open senders get these weights."""

    def advance_senders(self, number: int | None) -> list[Any]: ...

    def close_senders(self) -> None: ...


def changes_of(weights: WeightSource) -> Changes | None:
    return weights.changes() if isinstance(weights, RankWeights) else None
