"""Builds the arrays of each micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batching.planning import PackPlan, round_up
from megatron_rl.batching.rank_batches import RankBatch
from rollout.types import Floats, Ids, Routes

TARGET = np.dtype(
    [
        ("row", np.int32),  # The pack row whose output predicts the token.
        ("token", np.int32),
        ("index", np.int64),  # The token's place among all of the update's trained tokens, in example order.
        ("response", np.int32),  # Numbered within the pack.
        ("example", np.int32),  # Numbered within the update.
        ("domain", np.int16),  # Its place in `Pack.domains`, or -1.
        ("is_right", np.bool_),
        ("value", np.float32),
        ("return", np.float32),
        ("weight", np.float32),
        ("advantage", np.float32),
        ("engine_logprob", np.float32),  # NaN where unknown.
    ]
)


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
    routes: Routes | None
    """The engine's routes for each row, if every example has them."""
    domains: Sequence[str] = ()


def build_packs(share: RankBatch) -> list[Pack]:
    """A rank's micro-batches."""
    return [*map(_Builder(share).build, share.plans)]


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


class _Builder:
    def __init__(self, share: RankBatch) -> None:
        self._share = share
        self._examples = share.examples
        self._row_weight = share.row_weight

    def build(self, plan: PackPlan) -> Pack:
        rows = _Rows()
        targets = [np.empty(0, TARGET)]
        for run in plan:
            prompt = self._examples[run.members[0]].sample.prompt_ids
            shared = rows.add(prompt, self._row_weight * len(run.members)) if len(run.members) > 1 else None
            for member in run.members:
                example = self._examples[member]
                fed = example.sample.response_ids[: example.span - 1]
                if shared:
                    own = rows.add(fed, self._row_weight, context=shared)
                    predictors = np.append(shared[-1], np.arange(own.start, own.stop))
                else:
                    padding = run.tokens - example.fed_tokens
                    own = rows.add(np.concatenate([prompt, fed]), self._row_weight, padding=padding)
                    predictors = own.start + np.arange(len(prompt) - 1, example.fed_tokens)
                targets.append(self._targets(member, predictors, len(targets) - 1))
        padding = round_up(max(rows.count, 1), self._share.pack_multiple) - rows.count
        rows.add(np.empty(0, np.int32), 0.0, padding=padding)
        weights = np.concatenate(rows.weights)
        tokens = np.concatenate(rows.tokens)
        positions = np.concatenate(rows.positions)
        routes = self._routes_of(plan, weights)
        return Pack(tokens, positions, weights, rows.segments, np.concatenate(targets), routes, self._share.domains)

    def _targets(self, member: int, rows: NDArray[np.intp], response: int) -> NDArray[np.void]:
        example = self._examples[member]
        first_index = self._share.first_indices[member]
        sample = example.sample
        targets = np.empty(example.length, TARGET)
        targets["row"] = rows[example.trained]
        targets["token"] = sample.response_ids[example.trained]
        targets["index"] = np.arange(first_index, first_index + example.length)
        targets["response"] = response
        targets["domain"] = self._share.domains.index(sample.domain) if sample.domain else -1
        targets["weight"] = example.weight
        targets["example"] = member
        targets["is_right"] = sample.main_reward >= 1
        for name, values in (("advantage", example.advantage), ("value", example.values), ("return", example.returns)):
            targets[name] = values[: example.length] if isinstance(values, np.ndarray) else values or 0.0
        targets["engine_logprob"] = np.nan if sample.logprobs is None else sample.logprobs[example.trained]
        return targets

    def _routes_of(self, plan: PackPlan, weights: Floats) -> Routes | None:
        """Padding aside, a pack's rows are each run's prompt and then its responses."""
        if not (prompts := self._share.prompt_routes):
            return None
        pieces = [] if plan else [np.asarray(next(iter(prompts.values())))[:0]]
        for examples in ([self._examples[member] for member in run.members] for run in plan):
            prompt = len(examples[0].sample.prompt_ids)
            pieces.append(np.asarray(prompts[examples[0].sample.group])[:prompt])
            pieces += [np.asarray(each.sample.routes)[prompt : each.fed_tokens] for each in examples]
        routes = np.zeros((len(weights), *pieces[0].shape[1:]), pieces[0].dtype)
        routes[weights > 0] = np.concatenate(pieces)
        return routes
