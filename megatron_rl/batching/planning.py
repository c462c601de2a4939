"""Decides which sequences share a pack and a rank, from lengths alone.

Guarantees:
- every sequence is placed exactly once, whole;
- no pack exceeds the token cap, unless it holds one sequence, or one whole group, that is longer by itself;
- all ranks get the same number of packs, some of which may be empty.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from more_itertools import map_reduce

_RUNS_PER_RANK = 4


@dataclass(frozen=True, kw_only=True)
class PackingRules:
    token_cap: int
    share_prompts: bool = True
    least_saving: float = 0.0
    """Sequences are packed unshared after all, unless sharing saves this many tokens for each one that remains."""
    ranks: int = 1
    """The number of data-parallel ranks."""
    pack_count_multiple: int = 1
    sequence_multiple: int = 1
    """Sequences that share nothing are padded to a multiple of this, for context parallelism."""
    pack_multiple: int = 1
    """Packs are padded to a multiple of this, which is itself a multiple of `sequence_multiple`."""
    pair_cost: float = 0.0
    """The cost of one query attending to one key, where one token through the linear layers costs 1."""

    def cost(self, start: int, stop: int) -> float:
        """The cost of a sequence's tokens between these positions."""
        length = stop - start
        return length * (1 + self.pair_cost * (start + (length + 1) / 2))


class SequenceLengths(NamedTuple):
    """A sample's prompt and response, or one path through a branching episode."""

    prompt: int
    """Sequences with the same number here can share their prompt."""
    prompt_length: int
    """A branch may leave the prompt before its end, or have none of it."""
    response_length: int
    shared: int = 0
    """How many tokens it has in common with the sequence before it, if the two are of one episode."""

    @property
    def fed_tokens(self) -> int:
        """The last token predicts nothing, so it is not fed."""
        return self.prompt_length + self.response_length - 1


@dataclass(slots=True)
class PromptRun:
    """One copy of a prompt, and the sequences that follow it in a pack. They share their common prefixes."""

    prompt: int
    prompt_length: int
    members: list[int]
    tokens: int
    cost: float


type PackPlan = list[PromptRun]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def plan_packs(
    sequences: Sequence[SequenceLengths], rules: PackingRules, whole_groups: bool = False
) -> list[list[PackPlan]]:
    """For each rank, the plans of its packs. With `whole_groups`, the sequences of one prompt lie in one pack."""
    cap = rules.token_cap // rules.pack_multiple * rules.pack_multiple
    if rules.share_prompts:
        runs = _shared_runs(sequences, rules, cap, whole_groups)
        remaining = sum(run.tokens for run in runs)
        if sum(each.fed_tokens for each in sequences) - remaining >= rules.least_saving * remaining:
            return _place([_padded_if_alone(run, rules) for run in runs], rules, cap)
    runs = _separate_runs(sequences, rules)
    if not whole_groups:
        return _place(runs, rules, cap)
    # Each group is placed as one run, and then each of its sequences gets its own run back.
    groups = list(map_reduce(runs, attrgetter("prompt"), reducefunc=_joined).values())
    return [
        [[runs[member] for group in pack for member in group.members] for pack in packs]
        for packs in _place(groups, rules, cap)
    ]


def _padded_if_alone(run: PromptRun, rules: PackingRules) -> PromptRun:
    """A pack of such runs is then an unshared one, which Transformer Engine's ring can take."""
    return replace(run, tokens=round_up(run.tokens, rules.sequence_multiple)) if len(run.members) == 1 else run


def _joined(runs: list[PromptRun]) -> PromptRun:
    members = [member for run in runs for member in run.members]
    return replace(runs[0], members=members, tokens=sum(run.tokens for run in runs), cost=sum(run.cost for run in runs))


def _place(runs: list[PromptRun], rules: PackingRules, cap: int) -> list[list[PackPlan]]:
    ranks = [_best_fit(own, cap) for own in _spread(runs, rules.ranks)]
    count = round_up(max(1, *map(len, ranks)), rules.pack_count_multiple)
    return [_split_to_count(packs, count) for packs in ranks]


def _separate_runs(sequences: Sequence[SequenceLengths], rules: PackingRules) -> list[PromptRun]:
    runs = []
    for index, each in enumerate(sequences):
        tokens = round_up(each.fed_tokens, rules.sequence_multiple)
        runs.append(PromptRun(each.prompt, each.prompt_length, [index], tokens, rules.cost(0, tokens)))
    return runs


def _shared_runs(
    sequences: Sequence[SequenceLengths], rules: PackingRules, cap: int, whole_groups: bool
) -> list[PromptRun]:
    """Each sequence joins the latest run of its prompt if it can, and adds only the tokens that the run lacks."""
    cost_cap = _cost_cap(sequences, rules)
    runs: list[PromptRun] = []
    latest: dict[int, PromptRun] = {}
    for index, each in enumerate(sequences):
        end = each.fed_tokens
        if run := latest.get(each.prompt):
            shared = max(each.shared, min(each.prompt_length, run.prompt_length))
            cost = run.cost + rules.cost(shared, end)
            fits = run.tokens + end - shared <= cap and (cost <= cost_cap or cost <= 2 * rules.cost(0, shared))
            if fits or whole_groups:
                run.prompt_length = max(run.prompt_length, each.prompt_length)
                run.members.append(index)
                run.tokens += end - shared
                run.cost = cost
                continue
        cost = rules.cost(0, each.prompt_length) + rules.cost(each.prompt_length, end)
        runs.append(PromptRun(each.prompt, each.prompt_length, [index], end, cost))
        latest[each.prompt] = runs[-1]
    return runs


def _cost_cap(sequences: Sequence[SequenceLengths], rules: PackingRules) -> float:
    """Runs that are large next to a rank's work cannot be balanced, so their prefixes are repeated instead."""
    if rules.ranks == 1:
        return float("inf")
    prompts = {each.prompt: each.prompt_length for each in sequences}
    costs = [rules.cost(max(each.shared, each.prompt_length), each.fed_tokens) for each in sequences]
    costs += [rules.cost(0, length) for length in prompts.values()]
    return sum(costs) / (rules.ranks * _RUNS_PER_RANK)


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
