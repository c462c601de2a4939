"""The weight table: which parts a model has, and how a family's checkpoint stores them.

A part is one unfused matrix or vector, such as layer 3's key projection. A checkpoint's stored tensor is one or more
parts, one below the other, and so is a parameter of a running model. Loading, export and sync all use this table.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import Literal, NamedTuple

import torch
from more_itertools import constrained_batches, map_reduce, peekable
from torch import Tensor

from moe.errors import EngineError, first_few

type Shape = tuple[int, ...]
type Tensors = Mapping[str, Tensor]
"""One layer's weights in the embedded engine, by parameter name."""
type Bucket = list[tuple[str, Tensor]]
"""A bounded piece of the weight stream: whole tensors under their Hugging Face names."""
BLOCK = 128
"""In a stream of FP8 weights, each block of this many rows and columns has one scale."""
SCALES_SUFFIX = "_scale_inv"
"""After an FP8 tensor's name, this names its scales."""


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
    packable: bool = True
    """Whether the embedded engine only multiplies by it, and so may keep it in oneDNN's packed form."""
    layer: int | None = None
    expert: int | None = None

    @property
    def parts(self) -> dict[Part, Shape]:
        return {Part(role, self.layer, self.expert): shape for role, shape in self.shapes.items()}


class Arrangement(NamedTuple):
    """How a stored tensor differs from its parts lying one below the other."""

    groups: int = 1
    """Each part's rows are cut into this many groups, and the parts' groups are interleaved."""
    transposed: bool = False
    """Whether its matrices are `[in, out]`."""
    is_convolution: bool = False
    """Whether it is `[channels, 1, width]`, where its parts are `[channels, width]`."""


STACKED = Arrangement()


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a Hugging Face checkpoint, and the parts in it."""

    name: str
    parts: Mapping[Part, Shape]
    arrangement: Arrangement = STACKED

    @cached_property
    def by_expert(self) -> list["StoredTensor"]:
        """If it holds several experts, each one's slice of its leading dimension. Otherwise, only itself."""
        grouped = map_reduce(self.parts.items(), lambda item: item[0].expert)
        if len(grouped) == 1:
            return [self]
        return [replace(self, parts=dict(parts)) for parts in grouped.values()]

    @cached_property
    def shape(self) -> Shape:
        if len(self.by_expert) > 1:
            return (len(self.by_expert), *self.by_expert[0].shape)
        rows = sum(shape[0] for shape in self.parts.values())
        columns = next(iter(self.parts.values()))[1:]
        if self.arrangement.is_convolution:
            return (rows, 1, *columns)
        return (*columns, rows) if self.arrangement.transposed else (rows, *columns)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """The type that it has in a model of `model_dtype`."""
        # Rounding the selection bias would change which experts are picked.
        return torch.float32 if next(iter(self.parts)).role == "router_bias" else model_dtype

    def split(self, tensor: Tensor) -> dict[Part, Tensor]:
        """This tensor's parts. They are views of it, unless they are interleaved."""
        return {part: groups.flatten(0, 1) for part, groups in zip(self.parts, self._groups(tensor), strict=True)}

    def join(self, parts: Iterable[Tensor]) -> Tensor:
        """The inverse of `split`. It takes one part at a time, so they need not all exist at once."""
        parts = peekable(parts)
        if len(self.parts) == 1 and self.arrangement == STACKED:
            return next(parts).reshape(self.shape)
        whole = parts.peek().new_empty(self.shape)
        for groups, values in zip(self._groups(whole), parts, strict=True):
            groups.copy_(values.reshape(groups.shape))
        return whole

    def _groups(self, tensor: Tensor) -> list[Tensor]:
        """A view of each part, as `[groups, rows of a group, ...]`."""
        if len(self.by_expert) > 1:
            return [view for each, own in zip(self.by_expert, tensor, strict=True) for view in each._groups(own)]
        groups, transposed, is_convolution = self.arrangement
        rows = tensor[:, 0] if is_convolution else tensor.T if transposed else tensor
        return list(rows.unflatten(0, (groups, -1)).split([shape[0] // groups for shape in self.parts.values()], 1))


class WeightStreamCheck:
    """Checks that a weight stream brings an engine each tensor of the table exactly once."""

    def __init__(self, table: Mapping[str, StoredTensor], quantized: Collection[str] = ()) -> None:
        """The tensors named in `quantized` must also bring their scales."""
        self._missing = {name: (stored, stored.shape) for name, stored in table.items()}
        for name, stored in table.items():
            if name in quantized:
                self._missing[name + SCALES_SUFFIX] = (stored, scales_shape(stored.shape))

    def receive(self, name: str, shape: Sequence[int]) -> StoredTensor:
        """Mark a tensor as received, and return its entry in the table."""
        stored, expected = self._missing.pop(name, (None, None))
        if stored is None or expected != tuple(shape):
            raise EngineError(f"the engine did not expect {name} with shape {tuple(shape)}")
        return stored

    def finish(self) -> None:
        if self._missing:
            raise EngineError(f"the engine did not receive {first_few(list(self._missing))}")


def scales_shape(shape: Shape) -> Shape:
    """That of the scales of an FP8 matrix, or of a matrix for each expert."""
    *experts, rows, columns = shape
    return (*experts, ceil(rows / BLOCK), ceil(columns / BLOCK))


def weight_table(
    shapes: Mapping[Part, Shape], names: Mapping[str, str], arrangements: Mapping[str, Arrangement]
) -> dict[str, StoredTensor]:
    """Expand a family's `{role: name template}`. Parts whose names coincide are stored as one tensor.

    `arrangements` goes by the role of a tensor's first part.
    """
    grouped: dict[str, dict[Part, Shape]] = {}
    for part, shape in shapes.items():
        grouped.setdefault(names[part.role].format(layer=part.layer, expert=part.expert), {})[part] = shape
    return {
        name: StoredTensor(name, parts, arrangements.get(next(iter(parts)).role, STACKED))
        for name, parts in grouped.items()
    }


def in_buckets(table: Mapping[str, StoredTensor], values: int) -> Iterator[Sequence[StoredTensor]]:
    """The tensors, in buckets of at most this many values. A larger tensor goes alone, or with its partner."""
    partners = map_reduce(table.values(), _partner_key).values()
    for bucket in constrained_batches(partners, values, get_len=_total_size, strict=False):
        yield [stored for together in bucket for stored in together]


def tensors_with(table: Mapping[str, StoredTensor], parts: Collection[Part]) -> dict[str, StoredTensor]:
    """The tensors that an engine needs to replace these parts: those that hold any, and their partners."""
    keys = {_partner_key(stored) for stored in table.values() if any(part in parts for part in stored.parts)}
    return {name: stored for name, stored in table.items() if _partner_key(stored) in keys}


def _partner_key(stored: StoredTensor) -> Part:
    """SGLang joins latent attention's two down projections as they arrive, and drops one that comes alone."""
    part = next(iter(stored.parts))
    return part._replace(role="kv_down") if part.role == "q_down" else part


def _total_size(tensors: Iterable[StoredTensor]) -> int:
    return sum(stored.size for stored in tensors)
