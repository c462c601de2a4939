"""Splits a mini-batch over the data-parallel ranks. The driver reads lengths only, and each rank builds its arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from more_itertools import flatten, map_reduce

from megatron_rl.batching.examples import Example, Passes
from megatron_rl.batching.planning import PackingRules, PackPlan, SequenceLengths, plan_packs
from rollout.types import InputField

type MiniBatches = Sequence[Sequence[Example]]
"""A step's examples, with one mini-batch for each optimizer update."""


class PackKind(NamedTuple):
    """What all the examples of a pack have in common."""

    teacher: int
    needs_backward: bool


@dataclass(frozen=True, kw_only=True)
class RankBatch:
    """All that one rank needs of a mini-batch. Examples and sequences go by their numbers in the whole of it."""

    plans: list[PackPlan]
    kinds: list[PackKind]
    """The kind of each pack, which is the same on all ranks."""
    sequences: dict[int, tuple[int, int]]
    """Each sequence's example, and its number among that example's sequences."""
    examples: dict[int, Example]
    first_indices: dict[int, int]
    """The place of each example's first token among all of the mini-batch's trained tokens."""
    row_weight: float
    """One over the number of tokens that the whole mini-batch would feed the model if its sequences shared none."""
    pack_multiple: int
    domains: list[str]
    target_layout: list[tuple[str, np.dtype, tuple[int, ...]]]
    """The name, type and shape of each target field, which a rank without examples cannot see for itself."""
    prompt_inputs: dict[str, dict[int, InputField]]
    """By name and then by prompt, the prompts' input fields. Only fields that every example has are here."""


def sequences_of(examples: Sequence[Example]) -> tuple[list[SequenceLengths], list[tuple[int, int]]]:
    """The lengths of the examples' sequences, and which each is, as in `RankBatch.sequences`."""
    lengths = []
    sources = []
    for number, prompt in enumerate(_prompt_numbers(examples)):
        for place, own in enumerate(examples[number].sequence_lengths()):
            lengths.append(SequenceLengths(prompt, *own))
            sources.append((number, place))
    return lengths, sources


def _prompt_numbers(examples: Sequence[Example]) -> list[int]:
    """A prompt takes the number of the first example that has it. Only examples of one group share a prompt."""
    by_tokens: dict[tuple[int, bytes], int] = {}
    by_array: dict[tuple[int, int], int] = {}  # A group usually has one array, whose tokens are then read once.
    numbers = []
    for number, example in enumerate(examples):
        sample = example.sample
        array = (sample.group, id(sample.prompt_ids))
        if array not in by_array:
            by_array[array] = by_tokens.setdefault((sample.group, sample.prompt_ids.tobytes()), number)
        numbers.append(by_array[array])
    return numbers


def split_over_ranks(examples: Sequence[Example], rules: PackingRules) -> list[RankBatch]:
    lengths, sources = sequences_of(examples)
    first_indices = np.cumsum([0, *(example.length for example in examples)]).tolist()
    row_weight = 1 / sum(each.fed_tokens for each in lengths)
    domains = sorted({example.sample.domain for example in examples} - {""})
    target_layout = [(name, each.dtype, each.shape[1:]) for name, each in examples[0].target_fields().items()]
    input_names = _common_input_names(examples)
    batches = []
    plans_by_rank, kinds = _plan_by_kind(lengths, [examples[number] for number, _ in sources], rules)
    for plans in plans_by_rank:
        sequences = {member: sources[member] for plan in plans for run in plan for member in run.members}
        own = {number for number, _ in sequences.values()}
        # A rank without examples still pads, and must do so as the others do.
        prompts = {run.prompt for plan in plans for run in plan} or {0}
        batch = RankBatch(
            plans=plans,
            kinds=kinds,
            sequences=sequences,
            examples={number: _stripped(examples[number]) for number in own},
            first_indices={number: first_indices[number] for number in own},
            row_weight=row_weight,
            pack_multiple=rules.pack_multiple,
            domains=domains,
            target_layout=target_layout,
            prompt_inputs={name: {n: _prompt_input(examples[n], name) for n in prompts} for name in input_names},
        )
        batches.append(batch)
    return batches


def trained_sequences(examples: Sequence[Example], batches: Sequence[RankBatch]) -> list[SequenceLengths]:
    """The sequences that get a backward pass in these ranks' packs. Each copy of a prompt has a number of its own."""
    lengths, _ = sequences_of(examples)
    runs = {
        run.members[0]: run  # The ranks of one replica have the same runs.
        for batch in batches
        for plan, kind in zip(batch.plans, batch.kinds, strict=True)
        if kind.needs_backward
        for run in plan
    }
    trained = []
    for first, run in runs.items():
        trained.append(lengths[first]._replace(prompt=first, shared=0))
        trained += [lengths[member]._replace(prompt=first) for member in run.members[1:]]
    return trained


def _plan_by_kind(
    lengths: Sequence[SequenceLengths], owners: Sequence[Example], rules: PackingRules
) -> tuple[list[list[PackPlan]], list[PackKind]]:
    """Each rank's packs, and their kinds. A teacher or a backward pass then runs over no tokens but its own."""

    def kind_of(number: int) -> tuple[int, bool]:
        return owners[number].teacher, owners[number].passes is Passes.BOTH

    by_rank: list[list[PackPlan]] = [[] for _ in range(rules.ranks)]
    kinds = []
    for kind, numbers in map_reduce(range(len(lengths)), kind_of).items():
        planned = plan_packs([lengths[number] for number in numbers], rules, whole_groups=owners[0].needs_group)
        for all_plans, plans in zip(by_rank, planned, strict=True):
            for run in flatten(plans):
                run.members = [numbers[member] for member in run.members]
            all_plans += plans
        kinds += [PackKind(*kind)] * len(planned[0])
    return by_rank, kinds


def _common_input_names(examples: Sequence[Example]) -> list[str]:
    return [name for name in examples[0].input_fields() if all(name in each.input_fields() for each in examples)]


def _prompt_input(first: Example, name: str) -> InputField:
    """All copies of a prompt take its first sample's values, or sharing the prompt would change the loss."""
    values = first.input_fields()[name]
    # Remote values are cut by the rank that fetches them.
    return values[: len(first.sample.prompt_ids)] if isinstance(values, np.ndarray) else values


def _stripped(example: Example) -> Example:
    """Without what the ranks never read."""
    sample = replace(
        example.sample, text=None, extracted=None, reason=None, versions=None, token_rewards=None, parts={}, metrics={}
    )
    return replace(example, sample=sample)
