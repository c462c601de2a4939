"""Decides which responses share a pack and a rank, from lengths alone.

Guarantees:
- every response is placed exactly once, whole;
- no pack exceeds the token cap, unless it holds one sample that is longer by itself;
- all ranks get the same number of packs, some of which may be empty.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

_RUNS_PER_RANK = 4


@dataclass(frozen=True, kw_only=True)
class PackingRules:
    token_cap: int
    share_prompts: bool = True
    ranks: int = 1
    """The number of data-parallel ranks."""
    pack_count_multiple: int = 1
    sequence_multiple: int = 1
    """Unshared sequences are padded to a multiple of this, for context parallelism."""
    pack_multiple: int = 1
    """Packs are padded to a multiple of this, which is itself a multiple of `sequence_multiple`."""
    pair_cost: float = 0.0
    """The cost of one query attending to one key, where one token through the linear layers costs 1."""


class SampleLengths(NamedTuple):
    group: int
    prompt_length: int
    response_length: int


@dataclass(slots=True)
class PromptRun:
    """One copy of a prompt, and the responses that follow it in a pack."""

    members: list[int]
    tokens: int
    cost: float

    def join(self, other: Self) -> None:
        self.members += other.members
        self.tokens += other.tokens
        self.cost += other.cost


type PackPlan = list[PromptRun]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def plan_packs(samples: Sequence[SampleLengths], rules: PackingRules) -> list[list[PackPlan]]:
    """For each rank, the plans of its packs."""
    cap = rules.token_cap // rules.pack_multiple * rules.pack_multiple
    ranks = [_best_fit(runs, cap) for runs in _spread(_runs(samples, rules, cap), rules.ranks)]
    count = round_up(max(1, *map(len, ranks)), rules.pack_count_multiple)
    return [_split_to_count(packs, count) for packs in ranks]


def _runs(samples: Sequence[SampleLengths], rules: PackingRules, cap: int) -> list[PromptRun]:
    def run_of(members: list[int], start: int, length: int) -> PromptRun:
        return PromptRun(members, length, length * (1 + rules.pair_cost * (start + (length + 1) / 2)))

    # A response's last token predicts nothing, so it is not fed.
    if not rules.share_prompts:
        lengths = (round_up(prompt + response - 1, rules.sequence_multiple) for _, prompt, response in samples)
        return [run_of([index], 0, length) for index, length in enumerate(lengths)]
    tails = [run_of([index], prompt, response - 1) for index, (_, prompt, response) in enumerate(samples)]
    prompts = {group: run_of([], 0, prompt) for group, prompt, _ in samples}
    # Runs that are large next to a rank's work cannot be balanced, so their prompts are repeated instead.
    total_cost = sum(run.cost for run in (*tails, *prompts.values()))
    cost_cap = total_cost / (rules.ranks * _RUNS_PER_RANK) if rules.ranks > 1 else float("inf")
    runs: list[PromptRun] = []
    latest: dict[int, PromptRun] = {}
    for (group, prompt, _), tail in zip(samples, tails, strict=True):
        run = latest.get(group)
        too_costly = run is not None and run.cost + tail.cost > max(cost_cap, 2 * prompts[group].cost)
        if run is None or too_costly or run.tokens + tail.tokens > cap:
            run = latest[group] = run_of([], 0, prompt)
            runs.append(run)
        run.join(tail)
    return runs


def _spread(runs: list[PromptRun], ranks: int) -> list[list[PromptRun]]:
    """Costliest first, each to the rank with the least work so far."""
    by_rank: list[list[PromptRun]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for run in sorted(runs, key=lambda run: -run.cost):
        load, rank = loads[0]
        by_rank[rank].append(run)
        heapq.heapreplace(loads, (load + run.cost, rank))
    return by_rank


def _best_fit(runs: list[PromptRun], cap: int) -> list[PackPlan]:
    """Longest first, each into the fullest pack that has room."""
    packs: list[PackPlan] = []
    room: list[tuple[int, int]] = []
    for run in sorted(runs, key=lambda run: -run.tokens):
        place = bisect_left(room, (run.tokens, 0))
        free, index = room.pop(place) if place < len(room) else (cap, len(packs))
        if index == len(packs):
            packs.append([])
        packs[index].append(run)
        insort(room, (free - run.tokens, index))
    return packs


def _split_to_count(packs: list[PackPlan], count: int) -> list[PackPlan]:
    """Reach `count` packs by halving full ones, which keeps a pipeline busier than empty ones would."""

    def divisible(pack: PackPlan) -> int:
        return sum(run.tokens for run in pack) if len(pack) > 1 else 0

    queue = [(-divisible(pack), index) for index, pack in enumerate(packs)]
    heapq.heapify(queue)
    while len(packs) < count:
        if not queue or not queue[0][0]:
            packs.append([])
            continue
        index = queue[0][1]
        fullest = packs[index]
        packs.append(fullest[1::2])
        del fullest[1::2]
        heapq.heapreplace(queue, (-divisible(fullest), index))
        heapq.heappush(queue, (-divisible(packs[-1]), len(packs) - 1))
    return packs
