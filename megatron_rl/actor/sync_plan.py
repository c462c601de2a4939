"""Plans a weight sync: which ranks gather each bucket, from whom, and to whom they forward it.

The plan is a pure function, so every rank makes the same one for itself. It has these properties:

- Each destination gets each tensor that it needs once, and no other.
- A piece enters a node at most once, and only if no rank of that node holds it.
- Where several ranks could do a job, the one that has done least so far does it.
- A tensor that the servers take in FP8 is quantised by the first rank that has all of it, and its scales go with it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
from more_itertools import interleave_evenly, map_reduce

from megatron_rl.actor.holders import HeldPiece, held_pieces
from megatron_rl.config.model import ParallelConfig
from moe.folder import ModelFolder
from moe.weights import STACKED, Part, StoredTensor, in_buckets
from rollout.weight_source import Destinations, TensorMetadata, fp8_entries

_BUCKETS_IN_A_ROUND = 8  # So that each of a node's GPUs can gather one.


class Shard(NamedTuple):
    """The pieces of a bucket that the same ranks hold."""

    holders: frozenset[int]
    pieces: list[HeldPiece]
    nbytes: int
    """Their size on the way to a rank that gathers them."""


class Gather(NamedTuple):
    """One rank puts a bucket together, and forwards it within its node."""

    rank: int
    sources: list[int]
    """The rank that supplies each shard. It may be this rank itself."""
    forwards_to: Sequence[int]


class PlannedBucket(NamedTuple):
    tensors: Sequence[StoredTensor]
    dtype: torch.dtype
    """The tensors' type in the trainer."""
    is_quantized: bool
    quantized_by_holder: Mapping[Part, StoredTensor]
    """The tensors that are a single piece, which therefore leaves its holder in FP8."""
    shards: list[Shard]
    nbytes: int
    """Its size as the receivers get it."""
    receivers: tuple[int, ...]
    gathers: list[Gather]

    def entries(self, stored: StoredTensor) -> list[TensorMetadata]:
        """What the receivers get for one of its tensors."""
        return fp8_entries(stored) if self.is_quantized else [TensorMetadata(stored.name, self.dtype, stored.shape)]

    @property
    def alignment(self) -> int:
        """The size of its widest type."""
        return max(entry.dtype.itemsize for entry in self.entries(self.tensors[0]))


type Round = list[PlannedBucket]
"""Buckets that travel at the same time. Those of the widest type come first."""


class SyncPlan(NamedTuple):
    rounds: list[Round]
    changing_rounds: int
    """The frozen tensors come after this many rounds, so that a sync can stop before them."""


@dataclass(frozen=True, kw_only=True)
class SyncLayout:
    """All that a plan depends on."""

    model: ModelFolder
    dtype: torch.dtype
    parallel: ParallelConfig
    nodes: Sequence[str]
    """The node of each rank."""
    destinations: Destinations
    round_bytes: int
    """The most that a rank receives in one round. A larger tensor goes alone."""
    frozen: Collection[str] = ()
    quantized: Collection[str] = ()
    """The tensors that the receivers get in FP8."""


def plan_sync(layout: SyncLayout) -> SyncPlan:
    planner = _Planner(layout)
    table = layout.model.table
    changing = planner.rounds(stored for name, stored in table.items() if name not in layout.frozen)
    frozen = planner.rounds(stored for name, stored in table.items() if name in layout.frozen)
    return SyncPlan(changing + frozen, len(changing))


class _Kind(NamedTuple):
    """Tensors of one kind have much the same holders and receivers, and so they can share a bucket."""

    dtype: torch.dtype
    is_quantized: bool
    pipeline_rank: int
    expert_holders: frozenset[int] | None
    receivers: tuple[int, ...] | None


class _Planner:
    def __init__(self, layout: SyncLayout) -> None:
        self._layout = layout
        self._pieces = held_pieces(layout.model.architecture, layout.parallel, len(layout.nodes))
        self._forwarded_bytes: Counter[int] = Counter()
        self._supplied_bytes: Counter[int] = Counter()
        self._receivers = cache(self._find_receivers)
        self._by_node = cache(self._group_by_node)

    def rounds(self, tensors: Iterable[StoredTensor]) -> list[Round]:
        by_kind = [list(self._buckets(kind, own)) for kind, own in map_reduce(tensors, self._kind).items()]
        # With all kinds in each round, all holders send at once.
        buckets = interleave_evenly([*by_kind])
        routed = (bucket._replace(gathers=list(self._gathers(bucket))) for bucket in buckets)
        rounds = _in_rounds(routed, self._layout.round_bytes)
        return [sorted(each, key=lambda bucket: -bucket.alignment) for each in rounds]

    def _kind(self, stored: StoredTensor) -> _Kind:
        layout = self._layout
        part = next(iter(stored.parts))
        holders = self._pieces[part][0].holders
        pipeline_rank = min(holders) * layout.parallel.pp // len(layout.nodes)
        expert = part.expert if len(stored.by_expert) == 1 else None  # A tensor of all experts cannot be divided.
        expert_holders = None if expert is None else holders
        receivers = self._receivers(pipeline_rank, expert)
        is_quantized = stored.name in layout.quantized
        return _Kind(stored.dtype(layout.dtype), is_quantized, pipeline_rank, expert_holders, receivers)

    def _find_receivers(self, pipeline_rank: int, expert: int | None) -> tuple[int, ...] | None:
        destinations = self._layout.destinations
        if destinations is None:
            return None
        wanting = [each for each in destinations if each.pipeline_rank in (None, pipeline_rank)]
        experts = self._layout.model.architecture.experts
        if experts and expert is not None:
            wanting = [each for each in wanting if expert * each.ep_size // experts.count == each.ep_rank]
        return tuple(sorted({each.rank for each in wanting}))

    def _buckets(self, kind: _Kind, tensors: Sequence[StoredTensor]) -> Iterator[PlannedBucket]:
        """The buckets of one kind, still without their gathers."""
        itemsize = kind.dtype.itemsize
        values = max(1, self._layout.round_bytes // _BUCKETS_IN_A_ROUND // itemsize)
        for number, bucket in enumerate(in_buckets({stored.name: stored for stored in tensors}, values)):
            by_holder = self._single_pieces(bucket) if kind.is_quantized else {}
            pieces = chain.from_iterable(self._pieces[part] for stored in bucket for part in stored.parts)
            shards = [
                Shard(holders, own, sum(travelling_bytes(each, kind.dtype, by_holder) for each in own))
                for holders, own in map_reduce(pieces, lambda each: each.holders).items()
            ]
            nbytes = sum(map(_fp8_bytes, bucket)) if kind.is_quantized else sum(shard.nbytes for shard in shards)
            receivers = kind.receivers
            if receivers is None:
                receivers = (min(shards[number % len(shards)].holders),)
            yield PlannedBucket(bucket, kind.dtype, kind.is_quantized, by_holder, shards, nbytes, receivers, [])

    def _single_pieces(self, tensors: Iterable[StoredTensor]) -> dict[Part, StoredTensor]:
        plain = (stored for stored in tensors if len(stored.parts) == 1 and stored.arrangement == STACKED)
        return {part: stored for stored in plain for part in stored.parts if len(self._pieces[part]) == 1}

    def _gathers(self, bucket: PlannedBucket) -> Iterator[Gather]:
        """On each node, the receivers that hold all of the bucket gather it. If there are none, one receiver does."""
        holding_all = frozenset.intersection(*(shard.holders for shard in bucket.shards))
        holding_some = frozenset.union(*(shard.holders for shard in bucket.shards))
        nbytes = bucket.nbytes
        for receivers in self._by_node(bucket.receivers).values():
            gatherers = [rank for rank in receivers if rank in holding_all]
            if not gatherers:
                candidates = [rank for rank in receivers if rank in holding_some] or receivers
                gatherers = [_least_busy(candidates, self._forwarded_bytes, nbytes * (len(receivers) - 1))]
            others = [rank for rank in receivers if rank not in gatherers]
            for number, rank in enumerate(gatherers):
                sources = [self._source(shard, rank) for shard in bucket.shards]
                yield Gather(rank, sources, others[number :: len(gatherers)])

    def _source(self, shard: Shard, rank: int) -> int:
        """The nearest holder."""
        if rank in shard.holders:
            return rank
        on_its_node = self._by_node(shard.holders).get(self._layout.nodes[rank])
        return _least_busy(on_its_node or sorted(shard.holders), self._supplied_bytes, shard.nbytes)

    def _group_by_node(self, ranks: Collection[int]) -> Mapping[str, list[int]]:
        return map_reduce(sorted(ranks), self._layout.nodes.__getitem__)


def travelling_bytes(held: HeldPiece, dtype: torch.dtype, quantized_by_holder: Mapping[Part, StoredTensor]) -> int:
    """A piece's size on the way from its holder to a rank that gathers it."""
    stored = quantized_by_holder.get(held.piece.part)
    return _fp8_bytes(stored) if stored else held.size * dtype.itemsize


def _fp8_bytes(stored: StoredTensor) -> int:
    return sum(entry.nbytes for entry in fp8_entries(stored))


def _least_busy(ranks: Sequence[int], work: Counter[int], nbytes: int) -> int:
    """Choose a rank for a job of this size, and add the job to its work."""
    rank = min(ranks, key=work.__getitem__)
    work[rank] += nbytes
    return rank


def _in_rounds(buckets: Iterable[PlannedBucket], round_bytes: int) -> Iterator[Round]:
    """A round ends when one of the next bucket's receivers has no room for it."""
    current: Round = []
    received: Counter[int] = Counter()
    for bucket in buckets:
        nbytes = bucket.nbytes
        fullest = max(received[rank] for rank in bucket.receivers)
        if fullest and fullest + nbytes > round_bytes:
            yield current
            current = []
            received.clear()
        current.append(bucket)
        for rank in bucket.receivers:
            received[rank] += nbytes
    if current:
        yield current
