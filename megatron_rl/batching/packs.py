"""Builds the arrays of each pack: the sequences of one micro-batch, laid end to end.

A sequence adds rows only for the tokens that its run does not hold yet. So with the prompt `ab`, the sequences `abcd.`,
`abce.` and `abf.` make the rows `abcdef`, in the segments `ab`, `c`, `d`, `e` and `f`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batching.planning import PackPlan, round_up
from megatron_rl.batching.rank_batches import PackKind, RankBatch
from megatron_rl.batching.sequences import TrainedSequence, input_entries
from rollout.branches import Path
from rollout.sampling_mask import SamplingMask, joined_sampling_masks
from rollout.types import Floats, Ids, Routes

type Rows = NDArray[np.int64]

_NO_ROWS = np.empty(0, np.int64)
_PLACE_FIELDS = [
    ("row", np.int32),  # The pack row whose output predicts the token.
    ("index", np.int64),  # The token's place among all of the mini-batch's trained tokens, in example order.
    ("response", np.int32),  # Its sequence, numbered within the pack.
    ("example", np.int32),  # Numbered within the mini-batch.
    ("domain", np.int16),  # Its place in `Pack.domains`, or -1.
]
"""The target fields that say where a token belongs. The others come from `Example.target_fields`."""


class Segment(NamedTuple):
    """Rows that attend causally to each other, and to all the rows of `context`. Sequences part only at its end."""

    rows: range
    context: tuple[range, ...] = ()
    """The rows of each segment that comes before it in its sequences, in order."""

    @property
    def visible(self) -> Rows:
        """The rows of its context, and then its own."""
        return np.concatenate([np.arange(rows.start, rows.stop) for rows in (*self.context, self.rows)])


@dataclass(frozen=True, eq=False)
class Pack:
    tokens: Ids
    positions: Ids
    router_weights: Floats
    """Each row's weight in the routers' statistics: a share for each sequence that has it, and 0 for padding."""
    segments: list[Segment]
    targets: NDArray[np.void]
    """A record of the target fields for each trained token."""
    inputs: dict[str, NDArray[Any]]
    """The input fields, with an entry for each row. Padding has zeros."""
    domains: Sequence[str] = ()
    shares_within_episode: bool = False
    """Whether sequences of one episode share rows. Unlike the size of a group, their number has no limit."""
    teacher: int = 0
    needs_backward: bool = True
    sampling_mask: SamplingMask | None = None
    """A set for each of `targets`. Their sizes differ too widely for a field of its records."""

    @property
    def routes(self) -> Routes | None:
        return self.inputs.get("routes")


def build_packs(batch: RankBatch) -> list[Pack]:
    """A rank's micro-batches."""
    return [_build_pack(batch, plan, kind) for plan, kind in zip(batch.plans, batch.kinds, strict=True)]


class _Placed(NamedTuple):
    """A sequence, and where it lies in its pack."""

    example: int
    prompt: int
    sequence: TrainedSequence
    rows: Rows
    """The row of each token that it feeds."""
    shared: int
    """How many of those rows earlier sequences have added."""

    @property
    def added(self) -> Path:
        """The places in its sample of the tokens that it adds to the pack."""
        return self.sequence.path[self.shared : -1]


def _build_pack(batch: RankBatch, plan: PackPlan, kind: PackKind) -> Pack:
    placed = _place_sequences(batch, plan)
    filled = sum(run.tokens for run in plan)
    size = round_up(max(filled, 1), batch.pack_multiple)
    tokens = np.zeros(size, np.int32)
    sequences_through = np.zeros(size)
    for each in placed:
        sample = batch.examples[each.example].sample
        tokens[each.rows[each.shared :]] = np.append(sample.prompt_ids, sample.response_ids)[each.added]
        sequences_through[each.rows] += 1
    segments = _segments(placed, filled, size)
    return Pack(
        tokens=tokens,
        positions=np.concatenate([_positions(segment) for segment in segments]),
        router_weights=(batch.row_weight * sequences_through).astype(np.float32),
        segments=segments,
        targets=_targets(batch, placed),
        inputs={name: _input_field(name, batch, placed, sequences_through > 0) for name in batch.prompt_inputs},
        domains=batch.domains,
        shares_within_episode=any(each.shared and each.sequence.shared for each in placed),
        teacher=kind.teacher,
        needs_backward=kind.needs_backward,
        sampling_mask=_sampling_mask(batch, placed),
    )


def _place_sequences(batch: RankBatch, plan: PackPlan) -> list[_Placed]:
    """A sequence starts on the rows of its run's prompt, or on those of the sequence before it if they go further."""
    sequences_of = cache(lambda example: batch.examples[example].sequences())
    placed = []
    run_start = 0
    for run in plan:
        free_row = run_start
        prompt_rows = _NO_ROWS
        rows = _NO_ROWS
        for member in run.members:
            example, number = batch.sequences[member]
            sequence = sequences_of(example)[number]
            in_prompt = sequence.path.searchsorted(len(batch.examples[example].sample.prompt_ids))
            shared = max(prompt_rows[:in_prompt], rows[: sequence.shared], key=len)
            added = len(sequence.path) - 1 - len(shared)
            rows = np.append(shared, np.arange(free_row, free_row + added))
            free_row += added
            prompt_rows = max(prompt_rows, rows[:in_prompt], key=len)
            placed.append(_Placed(example, run.prompt, sequence, rows, len(shared)))
        run_start += run.tokens  # With its padding, under context parallelism.
    return placed


def _segments(placed: Sequence[_Placed], filled: int, size: int) -> list[Segment]:
    """Cuts the rows where a sequence's added rows begin, and after the last row that it shares."""
    cuts = {0, filled, size}
    row_before = {0: -1, filled: -1}  # The padding at the end follows nothing.
    for each in placed:
        last_shared = int(each.rows[each.shared - 1]) if each.shared else -1
        cuts.add(last_shared + 1)
        if len(each.added):
            row_before[int(each.rows[each.shared])] = last_shared
    segments = []
    context_after: dict[int, tuple[range, ...]] = {-1: ()}
    for start, stop in pairwise(sorted({*cuts, *row_before})):
        context = context_after[row_before.get(start, start - 1)]
        segments.append(Segment(range(start, stop), context))
        context_after[stop - 1] = (*context, range(start, stop))
    return segments


def _positions(segment: Segment) -> Ids:
    start = sum(map(len, segment.context))
    return np.arange(start, start + len(segment.rows), dtype=np.int32)


def _targets(batch: RankBatch, placed: Sequence[_Placed]) -> NDArray[np.void]:
    dtype = np.dtype([*_PLACE_FIELDS, *batch.target_layout])
    targets = [np.empty(0, dtype)]
    for number, each in enumerate(placed):
        example = batch.examples[each.example]
        path, trained, _ = each.sequence
        among_trained = example.trained_places.searchsorted(path[trained])
        fields = {name: values[among_trained] for name, values in example.target_fields().items()} | {
            "row": each.rows[trained - 1],
            "index": batch.first_indices[each.example] + among_trained,
            "response": number,
            "example": each.example,
            "domain": batch.domains.index(example.sample.domain) if example.sample.domain else -1,
        }
        targets.append(_records(fields, len(trained), dtype))
    return np.concatenate(targets)


def _sampling_mask(batch: RankBatch, placed: Sequence[_Placed]) -> SamplingMask | None:
    parts = []
    for each in placed:
        sample = batch.examples[each.example].sample
        in_response = each.sequence.path[each.sequence.trained] - len(sample.prompt_ids)
        parts.append((sample.sampling_mask.take(in_response) if sample.sampling_mask else None, len(in_response)))
    return joined_sampling_masks(parts)


def _records(fields: dict[str, Any], count: int, dtype: np.dtype) -> NDArray[np.void]:
    assert fields.keys() == set(dtype.names or ()), "the examples of a mini-batch have different target fields"
    records = np.empty(count, dtype)
    for name, values in fields.items():
        records[name] = values
    return records


def _input_field(name: str, batch: RankBatch, placed: Sequence[_Placed], is_fed: NDArray[np.bool_]) -> NDArray[Any]:
    """Padding aside, a pack's rows are the tokens that each sequence adds: first of its prompt, then of its own."""
    prompts = batch.prompt_inputs[name]
    # These may fetch the values from another process, which should happen once.
    of_prompt = cache(lambda prompt: np.asarray(prompts[prompt]))
    of_example = cache(lambda example: np.asarray(batch.examples[example].input_fields()[name]))
    pieces = [] if placed else [of_prompt(next(iter(prompts)))[:0]]
    for each in placed:
        sample = batch.examples[each.example].sample
        prompt_length = len(sample.prompt_ids)
        entries = input_entries(prompt_length + len(sample.response_ids), sample.branches)[each.added]
        pieces.append(of_prompt(each.prompt)[entries[entries < prompt_length]])
        pieces.append(of_example(each.example)[entries[entries >= prompt_length]])
    values = np.zeros((len(is_fed), *pieces[0].shape[1:]), pieces[0].dtype)
    values[is_fed] = np.concatenate(pieces)
    return values
