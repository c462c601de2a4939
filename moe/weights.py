"""The weight table: which parts a model has, and how a family's checkpoint stores them.

A part is one unfused matrix or vector, such as layer 3's key projection. A stored tensor is one or more parts, one
below the other. Loading, export and engine sync all go through this table.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from moe.architecture import Architecture
from moe.errors import EngineError, first_few

type Shape = tuple[int, ...]
type Bucket = list[tuple[str, Tensor]]
"""A bounded piece of the weight stream: whole tensors under their Hugging Face names."""


class Part(NamedTuple):
    role: str
    layer: int | None = None
    expert: int | None = None


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: Shape
    parts: Mapping[Part, Shape]

    @property
    def size(self) -> int:
        return prod(self.shape)

    def dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        # Rounding the selection bias would change which experts are picked.
        return torch.float32 if next(iter(self.parts)).role == "router_bias" else model_dtype

    def split(self, tensor: Tensor) -> dict[Part, Tensor]:
        """Views of this tensor's parts."""
        rows = tensor.flatten(0, 1) if len(self.shape) == 3 else tensor
        return dict(zip(self.parts, rows.split([shape[0] for shape in self.parts.values()]), strict=True))

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).reshape(self.shape)


class Checklist:
    """Sees that a weight stream brings an engine each tensor of the table once."""

    def __init__(self, table: Mapping[str, StoredTensor]) -> None:
        self._awaited = dict(table)

    def tick(self, name: str, shape: Sequence[int]) -> StoredTensor:
        stored = self._awaited.pop(name, None)
        if stored is None or stored.shape != tuple(shape):
            raise EngineError(f"the engine did not expect {name} with shape {tuple(shape)}")
        return stored

    def finish(self) -> None:
        if self._awaited:
            raise EngineError(f"the engine did not receive {first_few(list(self._awaited))}")


def part_shapes(model: Architecture) -> dict[Part, Shape]:
    """Every part of the model, first layer first. Matrices are `[out, in]`."""
    shapes: dict[Part, Shape] = {Part("embedding"): (model.vocab_size, model.hidden_size)}
    for layer in range(model.layers):
        shapes |= _attention_shapes(model, layer) | _feed_forward_shapes(model, layer)
    shapes[Part("final_norm")] = (model.hidden_size,)
    if not model.tied_head:
        shapes[Part("head")] = (model.vocab_size, model.hidden_size)
    return shapes


def weight_table(model: Architecture, names: Mapping[str, str]) -> dict[str, StoredTensor]:
    """Expand a family's `{role: name template}`. Parts whose names coincide are stored as one tensor."""
    grouped: dict[str, dict[Part, Shape]] = {}
    for part, shape in part_shapes(model).items():
        grouped.setdefault(names[part.role].format(layer=part.layer, expert=part.expert), {})[part] = shape
    return {name: StoredTensor(name, _stored_shape(parts), parts) for name, parts in grouped.items()}


def in_buckets(tensors: Iterable[StoredTensor], max_elements: int) -> Iterator[list[StoredTensor]]:
    """Consecutive runs of at most `max_elements`. A larger tensor travels alone."""
    bucket: list[StoredTensor] = []
    filled = 0
    for stored in tensors:
        if bucket and filled + stored.size > max_elements:
            yield bucket
            bucket = []
            filled = 0
        bucket.append(stored)
        filled += stored.size
    if bucket:
        yield bucket


def _stored_shape(parts: Mapping[Part, Shape]) -> Shape:
    rows = sum(shape[0] for shape in parts.values())
    columns = next(iter(parts.values()))[1:]
    experts = len({part.expert for part in parts})
    return (rows, *columns) if experts == 1 else (experts, rows // experts, *columns)


def _attention_shapes(model: Architecture, layer: int) -> dict[Part, Shape]:
    hidden = model.hidden_size
    queries = model.heads * model.head_dim
    keys = model.kv_heads * model.head_dim
    shapes: dict[str, Shape] = {"attention_norm": (hidden,)}
    shapes |= {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    if model.qkv_bias:
        shapes |= {"q_bias": (queries,), "k_bias": (keys,), "v_bias": (keys,)}
    if model.qk_norm:
        shapes |= {"q_norm": (model.head_dim,), "k_norm": (model.head_dim,)}
    return {Part(role, layer): shape for role, shape in shapes.items()}


def _feed_forward_shapes(model: Architecture, layer: int) -> dict[Part, Shape]:
    hidden = model.hidden_size

    def mlp(kind: str, width: int, expert: int | None = None) -> dict[Part, Shape]:
        sizes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return {Part(f"{kind}_{matrix}", layer, expert): shape for matrix, shape in sizes.items()}

    shapes: dict[Part, Shape] = {Part("mlp_norm", layer): (hidden,)}
    experts = model.experts_at(layer)
    if experts is None:
        return shapes | mlp("dense", model.mlp_width)
    shapes[Part("router", layer)] = (experts.count, hidden)
    if experts.selection_bias:
        shapes[Part("router_bias", layer)] = (experts.count,)
    if experts.shared_width:
        shapes |= mlp("shared", experts.shared_width)
    for expert in range(experts.count):
        shapes |= mlp("expert", experts.width, expert)
    return shapes
