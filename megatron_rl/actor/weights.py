"""Loads this rank's shards from a checkpoint, and streams the whole model back out under Hugging Face names."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_rl.actor.optimizer import OptimizerShard
from megatron_rl.actor.placement import VALUE_HEAD, Piece, RankMap, Split
from megatron_rl.runtime.memory import BUCKET_BYTES
from megatron_rl.runtime.run_spec import RunSpec
from moe.reader import PartReader
from moe.weights import Bucket, Part, Shape, StoredTensor, in_buckets

type _PiecesByPart = dict[Part, list[tuple[Piece, Tensor]]]


@dataclass(frozen=True, eq=False)
class ParameterSlice:
    """A piece, and the rows of the parameter that hold it."""

    piece: Piece
    parameter: Tensor
    rows: slice
    first_replica: bool
    """Whether this is the first of the data-parallel ranks that hold this piece."""
    duplicate: bool
    """Whether an earlier tensor or pipeline rank also holds this piece."""

    @property
    def primary(self) -> bool:
        """True on exactly one of the ranks that hold this piece."""
        return self.first_replica and not self.duplicate

    @property
    def values(self) -> Tensor:
        return self.parameter.detach()[self.rows]


def parameter_slices(stages: Sequence[GPTModel], run_spec: RunSpec) -> list[ParameterSlice]:
    """Every piece of the model that this rank holds, and where."""
    tensor = _split(parallel_state.get_tensor_model_parallel_group())
    expert = _split(parallel_state.get_expert_model_parallel_group())
    expert_tensor = _split(parallel_state.get_expert_tensor_parallel_group())
    rank_map = RankMap(run_spec.model.architecture, tensor, expert, expert_tensor)
    first_replica = parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
    first_expert_replica = parallel_state.get_expert_data_parallel_rank() == 0
    found = []
    for stage in stages:
        first_layer = stage.decoder.layers[0].layer_number - 1
        biases = [(name, buffer) for name, buffer in stage.named_buffers() if name.endswith("selection_bias")]
        for name, parameter in [*stage.named_parameters(), *biases]:
            if not parameter.numel():  # Transformer Engine stands in for an absent bias with an empty tensor.
                continue
            row = 0
            for piece in rank_map.pieces(name, first_layer):
                tied_copy = piece.part.role == "embedding" and not stage.pre_process
                duplicate = tied_copy or (piece.replicated and tensor.rank > 0)
                first = first_replica if piece.part.expert is None else first_expert_replica
                rows = slice(row, row + piece.rows.stop - piece.rows.start)
                found.append(ParameterSlice(piece, parameter, rows, first, duplicate))
                row = rows.stop
    return found


def load(held: Sequence[ParameterSlice], reader: PartReader) -> None:
    """Fill these slices from a model's files, and zero any vocabulary padding."""
    for each in held:
        part, rows, columns, _ = each.piece
        if part != VALUE_HEAD:
            each.values.copy_(reader.read(part, rows, columns or slice(None)))
        if part.role in ("embedding", "head"):
            each.parameter.detach()[each.rows.stop :].zero_()


def load_masters(held: Sequence[ParameterSlice], shards: Mapping[Tensor, OptimizerShard], reader: PartReader) -> None:
    """Fill this rank's master weights from a model's files. Megatron makes them from the rounded parameters."""
    for each in held:
        part, rows, columns, _ = each.piece
        shard = shards.get(each.parameter)
        if shard is None or part == VALUE_HEAD:
            continue
        # With a sharded optimizer, the rank has only a range of the flattened parameter.
        masters = shard.tensors["weights"]
        offset = each.rows.start * each.parameter[0].numel() - shard.first
        start = max(offset, 0)
        stop = min(offset + each.values.numel(), len(masters))
        if start < stop:
            values = reader.read(part, rows, columns or slice(None)).flatten()
            masters[start:stop].copy_(values[start - offset : stop - offset])


class WeightStream:
    """Gathers one bucket at a time to rank 0. It moves only pieces, and so works for every layout."""

    def __init__(self, held: Sequence[ParameterSlice], run_spec: RunSpec, device: torch.device) -> None:
        self._dtype = run_spec.dtype
        self._device = device
        self._buckets = list(in_buckets(run_spec.model.table, BUCKET_BYTES // self._dtype.itemsize))
        bucket_of = {part: n for n, bucket in enumerate(self._buckets) for stored in bucket for part in stored.parts}
        self._mine: list[list[ParameterSlice]] = [[] for _ in self._buckets]
        # Widest type first, so that every piece of a message starts on a multiple of its element size.
        for each in sorted(held, key=lambda each: -each.parameter.itemsize):
            if each.primary:
                self._mine[bucket_of[each.piece.part]].append(each)
        contents = [[(each.piece, each.values.nbytes) for each in bucket] for bucket in self._mine]
        self._contents = [contents] * dist.get_world_size()
        if dist.get_world_size() > 1:
            dist.gather_object(contents, self._contents if dist.get_rank() == 0 else None, dst=0)

    def __len__(self) -> int:
        return len(self._buckets)

    def bucket(self, number: int) -> Bucket:
        """All ranks call this. Rank 0 gets the tensors, which may be views of parameters; the others get nothing."""
        if dist.get_rank() > 0:
            if self._mine[number]:
                dist.send(torch.cat([each.values.flatten().view(torch.uint8) for each in self._mine[number]]), 0)
            return []
        pieces: _PiecesByPart = defaultdict(list)
        own = [(each.piece, each.values) for each in self._mine[number]]
        for piece, values in [*own, *self._receive(number)]:
            pieces[piece.part].append((piece, values))
        return [(stored.name, self._assemble(stored, pieces)) for stored in self._buckets[number]]

    def _receive(self, number: int) -> Iterator[tuple[Piece, Tensor]]:
        """The other ranks' pieces of a bucket, each as raw bytes."""
        for rank, contents in enumerate(self._contents):
            if rank > 0 and contents[number]:
                pieces, sizes = zip(*contents[number], strict=True)
                message = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
                dist.recv(message, rank)
                yield from zip(pieces, message.split(list(sizes)), strict=True)

    def _assemble(self, stored: StoredTensor, pieces: _PiecesByPart) -> Tensor:
        dtype = stored.dtype(self._dtype)
        arrived = sum(values.nbytes for part in stored.parts for _, values in pieces[part]) // dtype.itemsize
        if arrived != stored.size:
            raise RuntimeError(f"the actors hold {arrived} of the {stored.size} values of {stored.name}")
        return stored.join(self._whole_part(pieces[part], shape, dtype) for part, shape in stored.parts.items())

    def _whole_part(self, pieces: list[tuple[Piece, Tensor]], shape: Shape, dtype: torch.dtype) -> Tensor:
        if len(pieces) == 1:
            return pieces[0][1].view(dtype).view(shape)
        whole = torch.empty(shape, dtype=dtype, device=self._device)
        for piece, source in pieces:
            block = whole[piece.rows, piece.columns] if piece.columns else whole[piece.rows]
            block.copy_(source.view(dtype).view(block.shape))
        return whole


def _split(group: dist.ProcessGroup) -> Split:
    return Split(group.rank(), group.size())
