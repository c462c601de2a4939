"""Splits an update over the data-parallel ranks. The driver reads lengths only, and each rank builds its own arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batching.planning import PackingRules, PackPlan, SampleLengths, plan_packs
from rollout.types import AnyRoutes, Sample


@dataclass(frozen=True)
class Example:
    """A sample's first `length` sampled tokens, each with this weight in the loss. Arrays cover all sampled tokens."""

    sample: Sample
    length: int
    advantage: float | NDArray[np.floating] = 0.0
    weight: float = 0.0
    values: NDArray[np.floating] | None = None
    returns: NDArray[np.floating] | None = None

    @property
    def trained(self) -> NDArray[np.intp] | slice:
        """Where those tokens lie in the response."""
        return slice(self.length) if self.sample.sampled is None else np.flatnonzero(self.sample.sampled)[: self.length]

    @cached_property
    def span(self) -> int:
        """The response's tokens up to the last of them, observations included."""
        return trained.stop if isinstance(trained := self.trained, slice) else int(trained[-1]) + 1

    @property
    def fed_tokens(self) -> int:
        return len(self.sample.prompt_ids) + self.span - 1


@dataclass(frozen=True, kw_only=True)
class RankBatch:
    """All that one rank needs of an update. Examples go by their numbers in the whole of it."""

    plans: list[PackPlan]
    examples: dict[int, Example]
    first_indices: dict[int, int]
    """The place of each example's first token among all of the update's trained tokens."""
    row_weight: float
    pack_multiple: int
    domains: list[str]
    prompt_routes: dict[int, AnyRoutes] | None
    """By group, if every example has routes. All copies of a prompt replay these, or sharing would change the loss."""


def lengths_of(examples: Iterable[Example]) -> list[SampleLengths]:
    return [SampleLengths(example.sample.group, len(example.sample.prompt_ids), example.span) for example in examples]


def split_over_ranks(examples: Sequence[Example], rules: PackingRules) -> list[RankBatch]:
    first_indices = np.cumsum([0, *(example.length for example in examples)]).tolist()
    row_weight = 1 / sum(example.fed_tokens for example in examples)
    domains = sorted({example.sample.domain for example in examples} - {""})
    prompt_routes = _prompt_routes(examples)
    shares = []
    for plans in plan_packs(lengths_of(examples), rules):
        own = {member: _for_the_loss(examples[member]) for plan in plans for run in plan for member in run.members}
        # A rank without examples still pads, and must do so as the others do.
        groups = {example.sample.group for example in own.values()} or {examples[0].sample.group}
        share = RankBatch(
            plans=plans,
            examples=own,
            first_indices={member: first_indices[member] for member in own},
            row_weight=row_weight,
            pack_multiple=rules.pack_multiple,
            domains=domains,
            prompt_routes=prompt_routes and {group: prompt_routes[group] for group in groups},
        )
        shares.append(share)
    return shares


def _prompt_routes(examples: Sequence[Example]) -> dict[int, AnyRoutes] | None:
    """Those of each group's first sample."""
    found: dict[int, AnyRoutes] = {}
    for sample in (example.sample for example in examples):
        if (routes := sample.routes) is None:
            return None
        found.setdefault(sample.group, routes[: len(sample.prompt_ids)] if isinstance(routes, np.ndarray) else routes)
    return found


def _for_the_loss(example: Example) -> Example:
    return replace(example, sample=replace(example.sample, text=None, versions=None, token_rewards=None, parts={}))
