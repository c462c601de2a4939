"""Makes whole tensors, under their Hugging Face names, out of the ranks' slices.

`WeightStream` brings them all to rank 0, for an export or the embedded engine. `WeightExchange` brings each to the
ranks that hand it to SGLang, in FP8 if the servers take it so.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import attrgetter

import torch
import torch.distributed as dist
from more_itertools import map_reduce
from torch import Tensor

from megatron_rl.actor.placement import Piece
from megatron_rl.actor.sync_plan import Gather, PlannedBucket, Round, SyncLayout, SyncPlan, plan_sync, travelling_bytes
from megatron_rl.actor.weights import ParameterSlice
from megatron_rl.runtime.memory import BUCKET_BYTES
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.runtime.stream_memory import sync_round_bytes
from moe.fp8 import quantize_into
from moe.weights import STACKED, Bucket, Part, Shape, StoredTensor, in_buckets
from rollout.weight_source import Allocate, Destinations, FlatBucket, TensorMetadata, fp8_entries

type _PiecesByPart = dict[Part, list[tuple[Piece, Tensor]]]


class WeightStream:
    """Gathers one bucket at a time to rank 0. It moves only pieces, and so works for every layout."""

    def __init__(
        self,
        held: Sequence[ParameterSlice],
        table: Mapping[str, StoredTensor],
        dtype: torch.dtype,
        device: torch.device,
        merge: Callable[[ParameterSlice], Tensor] | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        """With LoRA, `merge` gives a slice's values with the adapter's update.

        The tensors named in `frozen` come last, in buckets of their own, so that a weight sync can stop before them.
        """
        self._values_of = merge or attrgetter("values")
        self._dtype = dtype
        self._device = device
        size = BUCKET_BYTES // dtype.itemsize
        changing = {name: stored for name, stored in table.items() if name not in frozen}
        self.changing_names = list(changing)
        self._buckets = list(in_buckets(changing, size))
        self.changing_buckets = len(self._buckets)
        self._buckets += in_buckets({name: stored for name, stored in table.items() if name in frozen}, size)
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
        own = [(each.piece, self._values_of(each)) for each in self._mine[number]]
        if dist.get_rank() > 0:
            if own:
                dist.send(torch.cat([_bytes(values) for _, values in own]), 0)
            return []
        pieces: _PiecesByPart = defaultdict(list)
        for piece, values in [*own, *self._receive(number)]:
            pieces[piece.part].append((piece, values))
        return [(stored.name, _assemble(stored, pieces, self._dtype)) for stored in self._buckets[number]]

    def _receive(self, number: int) -> Iterator[tuple[Piece, Tensor]]:
        """The other ranks' pieces of a bucket, each as raw bytes."""
        for rank, contents in enumerate(self._contents):
            if rank > 0 and contents[number]:
                pieces, sizes = zip(*contents[number], strict=True)
                message = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
                dist.recv(message, rank)
                yield from zip(pieces, message.split(list(sizes)), strict=True)


class WeightExchange:
    """This rank's part in a weight sync's plan."""

    def __init__(
        self,
        held: Sequence[ParameterSlice],
        run_spec: RunSpec,
        merge: Callable[[ParameterSlice, bool], Tensor] | None,
        frozen: Collection[str],
    ) -> None:
        """Replicas may each merge a LoRA adapter into the same piece. `merge` is told True for exactly one of them."""
        self._held = {each.piece: each for each in held}
        self._run_spec = run_spec
        self._merge = merge
        self._frozen = frozen
        self._rank = dist.get_rank()
        self._planned_for: tuple[Sequence[str], Destinations] | None = None
        self.plan = SyncPlan([], 0)

    def plan_for(self, nodes: Sequence[str], destinations: Destinations) -> None:
        """Make the plan for these destinations. `nodes` has the node of each rank."""
        if self._planned_for == (nodes, destinations):
            return
        run_spec = self._run_spec
        layout = SyncLayout(
            model=run_spec.model,
            dtype=run_spec.dtype,
            parallel=run_spec.config.parallel,
            nodes=nodes,
            destinations=destinations,
            round_bytes=sync_round_bytes(run_spec, BUCKET_BYTES),
            frozen=self._frozen,
            quantized=run_spec.quantized,
        )
        self.plan = plan_sync(layout)
        self._planned_for = (nodes, destinations)

    def run_round(self, number: int, allocate: Allocate) -> FlatBucket:
        """All ranks call this. Pieces travel to the ranks that gather them, and then whole buckets within each node."""
        buckets = self.plan.rounds[number]
        own = [bucket for bucket in buckets if self._rank in bucket.receivers]
        data = allocate(sum(bucket.nbytes for bucket in own))
        arrived = self._exchange_pieces(buckets, data.device)
        forwards = []
        for bucket, span in zip(own, data.split([bucket.nbytes for bucket in own]), strict=True):
            for gather in bucket.gathers:
                if gather.rank == self._rank:
                    self._fill(span, bucket, gather, arrived)
                    forwards += [dist.P2POp(dist.isend, span, rank) for rank in gather.forwards_to]
                elif self._rank in gather.forwards_to:
                    forwards.append(dist.P2POp(dist.irecv, span, gather.rank))
        _run_together(forwards)
        return FlatBucket([entry for bucket in own for entry in _entries(bucket)], data)

    def _exchange_pieces(self, buckets: Round, device: torch.device) -> dict[Piece, Tensor]:
        """Supply the other ranks' gathers. Returns the pieces that they supplied for this rank's, as raw bytes."""
        arrived = {}
        operations = []
        leaving: dict[Piece, Tensor] = {}  # A piece is merged and quantised once, however many ranks it goes to.
        for bucket in buckets:
            for gather in bucket.gathers:
                for shard, source in zip(bucket.shards, gather.sources, strict=True):
                    if source == self._rank != gather.rank:
                        for piece, _, _ in shard.pieces:
                            if piece not in leaving:
                                leaving[piece] = self._message(piece, bucket, gather is bucket.gathers[0])
                            operations.append(dist.P2POp(dist.isend, leaving[piece], gather.rank))
                    elif gather.rank == self._rank != source:
                        for held in shard.pieces:
                            nbytes = travelling_bytes(held, bucket.dtype, bucket.quantized_by_holder)
                            arrived[held.piece] = torch.empty(nbytes, dtype=torch.uint8, device=device)
                            operations.append(dist.P2POp(dist.irecv, arrived[held.piece], source))
        _run_together(operations)
        return arrived

    def _message(self, piece: Piece, bucket: PlannedBucket, is_first: bool) -> Tensor:
        """The bytes of one of this rank's pieces, as they travel."""
        values = self._values(piece, is_first)
        stored = bucket.quantized_by_holder.get(piece.part)
        if stored is None:
            return _bytes(values)
        message = values.new_empty(_total_bytes(fp8_entries(stored)), dtype=torch.uint8)
        _write_fp8(stored, values.view(stored.shape), message)
        return message

    def _fill(self, span: Tensor, bucket: PlannedBucket, gather: Gather, arrived: dict[Piece, Tensor]) -> None:
        """Put a bucket's tensors together, one at a time, from the pieces that arrived and this rank's own."""
        is_first = gather is bucket.gathers[0]
        pieces = map_reduce((each.piece for shard in bucket.shards for each in shard.pieces), attrgetter("part"))

        def take(piece: Piece) -> Tensor:
            return arrived.pop(piece) if piece in arrived else self._values(piece, is_first)

        targets = span.split([_total_bytes(bucket.entries(stored)) for stored in bucket.tensors])
        for stored, target in zip(bucket.tensors, targets, strict=True):
            first = pieces[next(iter(stored.parts))][0]
            if first.part in bucket.quantized_by_holder and first in arrived:
                target.copy_(arrived.pop(first))
                continue
            by_part = {part: [(piece, take(piece)) for piece in pieces[part]] for part in stored.parts}
            if bucket.is_quantized:
                _write_fp8(stored, _assemble(stored, by_part, bucket.dtype), target)
            elif len(by_part) == 1 and stored.arrangement == STACKED:  # Such as the embedding, which is large.
                _copy_pieces(by_part[first.part], target.view(bucket.dtype).view(stored.shape))
            else:
                target.view(bucket.dtype).view(stored.shape).copy_(_assemble(stored, by_part, bucket.dtype))
            del by_part  # Frees merged values before the next tensor's are made.

    def _values(self, piece: Piece, is_first: bool) -> Tensor:
        held = self._held[piece]
        return self._merge(held, is_first) if self._merge else held.values


def _entries(bucket: PlannedBucket) -> list[TensorMetadata]:
    return [entry for stored in bucket.tensors for entry in bucket.entries(stored)]


def _total_bytes(entries: Sequence[TensorMetadata]) -> int:
    return sum(entry.nbytes for entry in entries)


def _write_fp8(stored: StoredTensor, whole: Tensor, target: Tensor) -> None:
    """Fill an array of bytes with a tensor's FP8 values and their scales."""
    (_, values), (_, scales) = FlatBucket(fp8_entries(stored), target).tensors()
    quantize_into(whole, values, scales)


def _run_together(operations: list[dist.P2POp]) -> None:
    """NCCL lets only some ranks take part once the group has made a collective, as it has in `WeightStream`."""
    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()


def _bytes(values: Tensor) -> Tensor:
    return values.flatten().view(torch.uint8)


def _assemble(stored: StoredTensor, pieces: _PiecesByPart, model_dtype: torch.dtype) -> Tensor:
    dtype = stored.dtype(model_dtype)
    arrived = sum(values.nbytes for part in stored.parts for _, values in pieces[part]) // dtype.itemsize
    if arrived != stored.size:
        raise RuntimeError(f"the actors hold {arrived} of the {stored.size} values of {stored.name}")
    return stored.join(_whole_part(pieces[part], shape, dtype) for part, shape in stored.parts.items())


def _whole_part(pieces: list[tuple[Piece, Tensor]], shape: Shape, dtype: torch.dtype) -> Tensor:
    first = pieces[0][1]
    if len(pieces) == 1:
        return first.view(dtype).view(shape)
    whole = first.new_empty(shape, dtype=dtype)
    _copy_pieces(pieces, whole)
    return whole


def _copy_pieces(pieces: list[tuple[Piece, Tensor]], whole: Tensor) -> None:
    for piece, source in pieces:
        block = whole[piece.rows, piece.columns] if piece.columns else whole[piece.rows]
        block.copy_(source.view(whole.dtype).view(block.shape))
