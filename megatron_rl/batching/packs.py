"""Builds the arrays of each micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batching.planning import Header, PackingRules, PackPlan, plan_packs, round_up
from rollout.types import Floats, Ids, Sample

TARGET = np.dtype(
    [
        ("row", np.int32),  # The pack row whose output predicts the token.
        ("token", np.int32),
        ("index", np.int64),  # The token's place among all of the update's response tokens, in example order.
        ("weight", np.float32),
        ("advantage", np.float32),
        ("engine_logprob", np.float32),  # NaN where unknown.
    ]
)


@dataclass(frozen=True)
class Example:
    """A sample's first `length` response tokens, each with this advantage and this weight in the loss."""

    sample: Sample
    length: int
    advantage: float = 0.0
    weight: float = 0.0

    @property
    def fed_tokens(self) -> int:
        return len(self.sample.prompt_ids) + self.length - 1


class Segment(NamedTuple):
    """Rows that attend causally to each other, and to all the rows of `context`."""

    rows: range
    context: range = range(0)


@dataclass(frozen=True, eq=False)
class Pack:
    tokens: Ids
    positions: Ids
    router_weights: Floats
    """Each row's share of the update's fed tokens: more for a shared prompt, 0 for padding."""
    segments: list[Segment]
    targets: NDArray[np.void]


def make_packs(examples: Sequence[Example], rules: PackingRules) -> list[list[Pack]]:
    """Each data-parallel rank's micro-batches."""
    headers = [Header(example.sample.group, len(example.sample.prompt_ids), example.length) for example in examples]
    first_indices = np.cumsum([0, *(example.length for example in examples)]).tolist()
    row_weight = 1 / sum(example.fed_tokens for example in examples)
    return [
        [_build(plan, examples, first_indices, row_weight, rules) for plan in rank]
        for rank in plan_packs(headers, rules)
    ]


class _Rows:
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


def _build(
    plan: PackPlan, examples: Sequence[Example], first_indices: Sequence[int], row_weight: float, rules: PackingRules
) -> Pack:
    rows, targets = _Rows(), [np.empty(0, TARGET)]
    for run in plan:
        prompt = examples[run.members[0]].sample.prompt_ids
        shared = rows.add(prompt, row_weight * len(run.members)) if len(run.members) > 1 else None
        for member in run.members:
            example = examples[member]
            fed = example.sample.response_ids[: example.length - 1]
            if shared:
                predictors = [shared[-1], *rows.add(fed, row_weight, context=shared)]
            else:
                own = rows.add(np.concatenate([prompt, fed]), row_weight, padding=run.tokens - example.fed_tokens)
                predictors = list(own[len(prompt) - 1 : example.fed_tokens])
            targets.append(_targets(example, predictors, first_indices[member]))
    rows.add(np.empty(0, np.int32), 0.0, padding=round_up(max(rows.count, 1), rules.pack_multiple) - rows.count)
    tokens, positions, weights = (
        np.concatenate(rows.tokens),
        np.concatenate(rows.positions),
        np.concatenate(rows.weights),
    )
    return Pack(tokens, positions, weights, rows.segments, np.concatenate(targets))


def _targets(example: Example, rows: Sequence[int], first_index: int) -> NDArray[np.void]:
    sample, targets = example.sample, np.empty(example.length, TARGET)
    targets["row"] = rows
    targets["token"] = sample.response_ids[: example.length]
    targets["index"] = np.arange(first_index, first_index + example.length)
    targets["weight"] = example.weight
    targets["advantage"] = example.advantage
    targets["engine_logprob"] = np.nan if sample.logprobs is None else sample.logprobs[: example.length]
    return targets
