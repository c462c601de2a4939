"""Builds the arrays of each pack: the sequences of one micro-batch, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batching.planning import PackPlan, round_up
from megatron_rl.batching.rank_batches import RankBatch
from rollout.types import Floats, Ids, Routes

_PLACE_FIELDS = [
    ("row", np.int32),  # The pack row whose output predicts the token.
    ("index", np.int64),  # The token's place among all of the mini-batch's trained tokens, in example order.
    ("response", np.int32),  # Numbered within the pack.
    ("example", np.int32),  # Numbered within the mini-batch.
    ("domain", np.int16),  # Its place in `Pack.domains`, or -1.
]
"""The target fields that say where a token belongs. The others come from `Example.target_fields`."""


class Segment(NamedTuple):
    """Rows that attend causally to each other, and to all the rows of `context`."""

    rows: range
    context: range = range(0)


@dataclass(frozen=True, eq=False)
class Pack:
    tokens: Ids
    positions: Ids
    router_weights: Floats
    """Each row's weight in the routers' statistics: more for a shared prompt, and 0 for padding."""
    segments: list[Segment]
    targets: NDArray[np.void]
    """A record of the target fields for each trained token."""
    inputs: dict[str, NDArray[Any]]
    """The input fields, with an entry for each row. Padding has zeros."""
    domains: Sequence[str] = ()

    @property
    def routes(self) -> Routes | None:
        return self.inputs.get("routes")


def build_packs(batch: RankBatch) -> list[Pack]:
    """A rank's micro-batches."""
    return [_build_pack(batch, plan) for plan in batch.plans]


class _Rows:
    """The rows of a pack that is being built."""

    def __init__(self) -> None:
        self.count = 0
        self.segments: list[Segment] = []
        self.tokens: list[Ids] = []
        self.positions: list[Ids] = []
        self.weights: list[Floats] = []

    def add(self, tokens: Ids, weight: float, context: range = range(0), padding: int = 0) -> range:
        rows = range(self.count, self.count + len(tokens) + padding)
        if rows:
            self.count = rows.stop
            self.segments.append(Segment(rows, context))
            self.tokens += [tokens, np.zeros(padding, np.int32)]
            self.positions.append(np.arange(len(context), len(context) + len(rows), dtype=np.int32))
            self.weights += [np.full(len(tokens), weight, np.float32), np.zeros(padding, np.float32)]
        return rows


def _build_pack(batch: RankBatch, plan: PackPlan) -> Pack:
    rows = _Rows()
    targets = [np.empty(0, [*_PLACE_FIELDS, *batch.target_layout])]
    for run in plan:
        prompt = batch.examples[run.members[0]].sample.prompt_ids
        shared_prompt = rows.add(prompt, batch.row_weight * len(run.members)) if len(run.members) > 1 else None
        for member in run.members:
            example = batch.examples[member]
            fed = example.sample.response_ids[: example.span - 1]
            if shared_prompt:
                own = rows.add(fed, batch.row_weight, context=shared_prompt)
                predictors = np.append(shared_prompt[-1], np.arange(own.start, own.stop))
            else:
                own = rows.add(np.concatenate([prompt, fed]), batch.row_weight, padding=run.tokens - example.fed_tokens)
                predictors = own.start + np.arange(len(prompt) - 1, example.fed_tokens)
            fields = example.target_fields() | {
                "row": predictors[example.trained],
                "index": batch.first_indices[member] + np.arange(example.length),
                "response": len(targets) - 1,
                "example": member,
                "domain": batch.domains.index(example.sample.domain) if example.sample.domain else -1,
            }
            targets.append(_records(fields, example.length, targets[0].dtype))
    rows.add(np.empty(0, np.int32), 0.0, padding=round_up(max(rows.count, 1), batch.pack_multiple) - rows.count)
    weights = np.concatenate(rows.weights)
    return Pack(
        tokens=np.concatenate(rows.tokens),
        positions=np.concatenate(rows.positions),
        router_weights=weights,
        segments=rows.segments,
        targets=np.concatenate(targets),
        inputs={name: _input_field(name, batch, plan, weights > 0) for name in batch.prompt_inputs},
        domains=batch.domains,
    )


def _records(fields: dict[str, Any], count: int, dtype: np.dtype) -> NDArray[np.void]:
    assert fields.keys() == set(dtype.names or ()), "the examples of a mini-batch have different target fields"
    records = np.empty(count, dtype)
    for name, values in fields.items():
        records[name] = values
    return records


def _input_field(name: str, batch: RankBatch, plan: PackPlan, is_fed: NDArray[np.bool_]) -> NDArray[Any]:
    """Padding aside, a pack's rows are each run's prompt and then its responses."""
    prompts = batch.prompt_inputs[name]
    pieces = [] if plan else [np.asarray(next(iter(prompts.values())))[:0]]
    for run in plan:
        examples = [batch.examples[member] for member in run.members]
        prompt_length = len(examples[0].sample.prompt_ids)
        pieces.append(np.asarray(prompts[examples[0].sample.group])[:prompt_length])
        pieces += [np.asarray(each.input_fields()[name])[prompt_length : each.fed_tokens] for each in examples]
    values = np.zeros((len(is_fed), *pieces[0].shape[1:]), pieces[0].dtype)
    values[is_fed] = np.concatenate(pieces)
    return values
