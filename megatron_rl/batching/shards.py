"""One context-parallel rank's view of a pack, and the keys that each of its queries may see."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batching.packs import Pack, Rows

CPU_BLOCK_QUERIES = 64
"""Neighbouring spans with this many queries between them attend as one block."""


class Span(NamedTuple):
    """The next `queries` local rows. They are the last of `keys`, and each sees the keys up to itself."""

    queries: int
    keys: Rows


@dataclass(frozen=True, eq=False)
class Shard:
    rows: Rows
    """The pack rows that this rank holds."""
    spans: list[Span]
    """Keys are numbered as they lie once all ranks' rows are gathered in rank order."""
    targets: NDArray[np.void]
    """The targets predicted on this rank, with local row numbers."""
    gathered_at: Rows
    """Where each of the pack's rows lies once they are so gathered."""
    target_numbers: Rows | None = None
    """Which of the pack's targets this rank has. None means all."""


def shard_pack(pack: Pack, rank: int, ranks: int) -> Shard:
    if ranks == 1:
        spans = [Span(len(segment.rows), segment.visible) for segment in pack.segments]
        every_row = np.arange(len(pack.tokens))
        return Shard(every_row, spans, pack.targets, every_row)
    chunks = [_chunks(segment.rows, 2 * ranks) for segment in pack.segments]
    held = [
        np.concatenate([_array(chunk) for each in chunks for chunk in _held_by(holder, each)])
        for holder in range(ranks)
    ]
    gathered_at = np.argsort(np.concatenate(held))
    spans = []
    for segment, each in zip(pack.segments, chunks, strict=True):
        keys = gathered_at[segment.visible]
        earlier = len(keys) - segment.rows.stop
        spans += [Span(len(chunk), keys[: earlier + chunk.stop]) for chunk in _held_by(rank, each) if chunk]
    predictors = gathered_at[pack.targets["row"]]
    holders = predictors // len(held[rank])
    targets = pack.targets[holders == rank]
    targets["row"] = predictors[holders == rank] % len(held[rank])
    return Shard(held[rank], spans, targets, gathered_at, np.flatnonzero(holders == rank))


def has_whole_sequences(pack: Pack, ranks: int) -> bool:
    """Whether no rows are shared and each sequence splits evenly, as Transformer Engine's own layout requires."""
    multiple = 2 * ranks if ranks > 1 else 1
    return not any(context or len(rows) % multiple for rows, context in pack.segments)


def _chunks(rows: range, count: int) -> list[range]:
    """A segment in consecutive chunks, whose sizes differ by one at most.

    Chunk `n` is as long as the segment has rows whose number is `n` modulo `count`. Over a whole pack, each chunk
    number therefore gets equally many rows, and no segment needs padding.
    """
    sizes = [len(rows[(number - rows.start) % count :: count]) for number in range(count)]
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=rows.start))]


def _held_by(rank: int, chunks: list[range]) -> tuple[range, range]:
    """An early chunk and its mirror image, which evens out causal attention. Transformer Engine expects this order."""
    return chunks[rank], chunks[-1 - rank]


def _array(rows: range) -> Rows:
    return np.arange(rows.start, rows.stop)
