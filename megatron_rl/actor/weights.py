"""Loads this rank's shards from a checkpoint, and streams the whole model back out under Hugging Face names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_rl.actor.placement import Piece, Split, StageMap
from megatron_rl.runtime.memory import BUCKET_BYTES
from megatron_rl.runtime.run_spec import RunSpec
from moe.reader import WeightReader
from moe.weights import Bucket, Part, Shape, StoredTensor, in_buckets, part_shapes

VALUE_HEAD = Part("value_head")
"""The critic's. It starts at zero."""


@dataclass(frozen=True, eq=False)
class ParameterSlice:
    """A piece, and the rows of the parameter that hold it."""

    piece: Piece
    parameter: Tensor
    rows: slice
    first_replica: bool
    """Among the data-parallel ranks that hold this piece."""
    duplicate: bool
    """Whether another tensor or pipeline rank stands for it."""

    @property
    def primary(self) -> bool:
        """True on exactly one of the ranks that hold this piece."""
        return self.first_replica and not self.duplicate

    @property
    def values(self) -> Tensor:
        return self.parameter.detach()[self.rows]


def shapes_of(run_spec: RunSpec) -> dict[Part, Shape]:
    model = run_spec.model.architecture
    return part_shapes(model) | {VALUE_HEAD: (1, model.hidden_size)}


def parameter_slices(stages: Sequence[GPTModel], run_spec: RunSpec) -> list[ParameterSlice]:
    model = run_spec.model.architecture
    shapes = shapes_of(run_spec)
    tensor = _split(parallel_state.get_tensor_model_parallel_group())
    first_replica = parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
    first_expert_replica = parallel_state.get_expert_data_parallel_rank() == 0
    found = []
    for stage in stages:
        stage_map = StageMap(
            model=model,
            shapes=shapes,
            first_layer=stage.decoder.layers[0].layer_number - 1,
            tensor=tensor,
            expert=_split(parallel_state.get_expert_model_parallel_group()),
            expert_tensor=_split(parallel_state.get_expert_tensor_parallel_group()),
        )
        biases = [(name, buffer) for name, buffer in stage.named_buffers() if name.endswith("selection_bias")]
        # Transformer Engine stands in for an absent bias with an empty tensor.
        for name, parameter in (entry for entry in [*stage.named_parameters(), *biases] if entry[1].numel()):
            row = 0
            for piece in stage_map.pieces(name):
                tied_copy = piece.part.role == "embedding" and not stage.pre_process
                first = first_replica if piece.part.expert is None else first_expert_replica
                rows = slice(row, row + piece.rows.stop - piece.rows.start)
                found.append(
                    ParameterSlice(piece, parameter, rows, first, tied_copy or (piece.replicated and tensor.rank > 0))
                )
                row = rows.stop
    return found


def load(held: Sequence[ParameterSlice], reader: WeightReader) -> None:
    for held_slice in (held_slice for held_slice in held if held_slice.piece.part != VALUE_HEAD):
        piece = held_slice.piece
        held_slice.values.copy_(reader.read(piece.part, piece.rows, piece.columns or slice(None)))
        if piece.part.role in ("embedding", "head"):
            held_slice.parameter.detach()[held_slice.rows.stop :].zero_()


class WeightStream:
    """Gathers one bucket at a time to rank 0. The same few lines serve every layout, since they move only pieces."""

    def __init__(self, held: Sequence[ParameterSlice], run_spec: RunSpec, device: torch.device) -> None:
        self._dtype = run_spec.dtype
        self._device = device
        self._buckets = list(in_buckets(run_spec.model.table.values(), BUCKET_BYTES // self._dtype.itemsize))
        bucket_of = {part: n for n, bucket in enumerate(self._buckets) for stored in bucket for part in stored.parts}
        self._mine: list[list[ParameterSlice]] = [[] for _ in self._buckets]
        for held_slice in held:
            if held_slice.primary:
                self._mine[bucket_of[held_slice.piece.part]].append(held_slice)
        # Widest type first, so that every piece of a message starts on a multiple of its element size.
        for bucket in self._mine:
            bucket.sort(key=lambda held_slice: -held_slice.parameter.itemsize)
        contents = [[(held_slice.piece, held_slice.values.nbytes) for held_slice in bucket] for bucket in self._mine]
        self._contents = [contents] * dist.get_world_size()
        if dist.get_world_size() > 1:
            dist.gather_object(contents, self._contents if dist.get_rank() == 0 else None, dst=0)

    def __len__(self) -> int:
        return len(self._buckets)

    def bucket(self, number: int) -> Bucket:
        """All ranks call this. Rank 0 gets the tensors, which may be views of parameters; the others get nothing."""
        if dist.get_rank() > 0:
            if self._mine[number]:
                dist.send(
                    torch.cat([held_slice.values.flatten().view(torch.uint8) for held_slice in self._mine[number]]), 0
                )
            return []
        pieces: dict[Part, list[tuple[Piece, Tensor]]] = {}
        for held_slice in self._mine[number]:
            pieces.setdefault(held_slice.piece.part, []).append((held_slice.piece, held_slice.values))
        for piece, raw in self._receive(number):
            pieces.setdefault(piece.part, []).append((piece, raw))
        return [(stored.name, self._assemble(stored, pieces)) for stored in self._buckets[number]]

    def _receive(self, number: int) -> Iterator[tuple[Piece, Tensor]]:
        for rank, contents in enumerate(self._contents):
            if rank > 0 and contents[number]:
                pieces, sizes = zip(*contents[number], strict=True)
                message = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
                dist.recv(message, rank)
                yield from zip(pieces, message.split(list(sizes)), strict=True)

    def _assemble(self, stored: StoredTensor, pieces: dict[Part, list[tuple[Piece, Tensor]]]) -> Tensor:
        dtype = stored.dtype(self._dtype)
        values = [values.view(dtype) for part in stored.parts for _, values in pieces.get(part, [])]
        if (arrived := sum(value.numel() for value in values)) != stored.size:
            raise RuntimeError(f"the actors hold {arrived} of the {stored.size} values of {stored.name}")
        if len(values) == 1:
            return values[0].view(stored.shape)
        whole = torch.empty(stored.shape, dtype=dtype, device=self._device)
        for part, target in stored.split(whole).items():
            for piece, source in pieces[part]:
                window = target[piece.rows, piece.columns] if piece.columns else target[piece.rows]
                window.copy_(source.view(dtype).view(window.shape))
        return whole


def _split(group: dist.ProcessGroup) -> Split:
    return Split(group.rank(), group.size())
