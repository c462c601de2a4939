"""The weight table: which parts a model has, and how a family's checkpoint stores them.

A part is one unfused matrix or vector, such as layer 3's key projection. A checkpoint's stored tensor is one or more
parts, one below the other, and so is a parameter of a running model. Loading, export and sync all use this table.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import Literal, NamedTuple

import torch
from more_itertools import constrained_batches
from torch import Tensor

from moe.errors import EngineError, first_few

type Shape = tuple[int, ...]
type Tensors = Mapping[str, Tensor]
"""One layer's weights in the embedded engine, by parameter name."""
type Bucket = list[tuple[str, Tensor]]
"""A bounded piece of the weight stream: whole tensors under their Hugging Face names."""


class Part(NamedTuple):
    """Names one unfused matrix or vector. Checkpoints store tensors under these fields, so roles never change."""

    role: str
    layer: int | None = None
    expert: int | None = None


class Parameter(NamedTuple):
    """The parts that the trainer and the embedded engine both keep as one tensor."""

    name: str
    """Within a layer, Megatron's name without `self_attention.`, `mlp.`, `.weight` or an expert's number."""
    shapes: Mapping[str, Shape]
    """Each part's shape, by its role. Matrices are `[out, in]`."""
    split: Literal["rows", "columns"] | None = None
    """How tensor parallelism divides each part. With None, every rank holds all of it."""
    groups: int = 0
    """If set, Megatron cuts each part into this many groups of rows, and interleaves the parts' groups."""
    layer: int | None = None
    expert: int | None = None

    @property
    def parts(self) -> dict[Part, Shape]:
        return {Part(role, self.layer, self.expert): shape for role, shape in self.shapes.items()}


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a Hugging Face checkpoint, and the parts in it."""

    name: str
    shape: Shape
    parts: Mapping[Part, Shape]

    @property
    def size(self) -> int:
        return prod(self.shape)

    def dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """The type that it has in a model of `model_dtype`."""
        # Rounding the selection bias would change which experts are picked.
        return torch.float32 if next(iter(self.parts)).role == "router_bias" else model_dtype

    def split(self, tensor: Tensor) -> dict[Part, Tensor]:
        """Views of this tensor's parts."""
        rows = tensor.flatten(0, 1) if len(self.shape) == 3 else tensor
        return dict(zip(self.parts, rows.split([shape[0] for shape in self.parts.values()]), strict=True))

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).reshape(self.shape)


class WeightStreamCheck:
    """Checks that a weight stream brings an engine each tensor of the table exactly once."""

    def __init__(self, table: Mapping[str, StoredTensor]) -> None:
        self._missing = dict(table)

    def receive(self, name: str, shape: Sequence[int]) -> StoredTensor:
        """Mark a tensor as received, and return its entry in the table."""
        stored = self._missing.pop(name, None)
        if stored is None or stored.shape != tuple(shape):
            raise EngineError(f"the engine did not expect {name} with shape {tuple(shape)}")
        return stored

    def finish(self) -> None:
        if self._missing:
            raise EngineError(f"the engine did not receive {first_few(list(self._missing))}")


def weight_table(shapes: Mapping[Part, Shape], names: Mapping[str, str]) -> dict[str, StoredTensor]:
    """Expand a family's `{role: name template}`. Parts whose names coincide are stored as one tensor."""
    grouped: dict[str, dict[Part, Shape]] = {}
    for part, shape in shapes.items():
        grouped.setdefault(names[part.role].format(layer=part.layer, expert=part.expert), {})[part] = shape
    return {name: StoredTensor(name, _stored_shape(parts), parts) for name, parts in grouped.items()}


def in_buckets(table: Mapping[str, StoredTensor], values: int) -> Iterator[Sequence[StoredTensor]]:
    """Consecutive tensors with at most this many values between them. A larger tensor goes alone."""
    return constrained_batches(table.values(), values, get_len=attrgetter("size"), strict=False)


def _stored_shape(parts: Mapping[Part, Shape]) -> Shape:
    """Parts lie one below the other, under a leading dimension if they belong to several experts."""
    rows = sum(shape[0] for shape in parts.values())
    columns = next(iter(parts.values()))[1:]
    experts = len({part.expert for part in parts})
    return (rows, *columns) if experts == 1 else (experts, rows // experts, *columns)
