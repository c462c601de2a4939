"""Splits a mini-batch over the data-parallel ranks. The driver reads lengths only, and each rank builds its arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron_rl.batching.examples import Example
from megatron_rl.batching.planning import PackingRules, PackPlan, SampleLengths, plan_packs
from rollout.types import InputField

type MiniBatches = Sequence[Sequence[Example]]
"""A step's examples, with one mini-batch for each optimizer update."""


@dataclass(frozen=True, kw_only=True)
class RankBatch:
    """All that one rank needs of a mini-batch. Examples go by their numbers in the whole mini-batch."""

    plans: list[PackPlan]
    examples: dict[int, Example]
    first_indices: dict[int, int]
    """The place of each example's first token among all of the mini-batch's trained tokens."""
    row_weight: float
    """One over the number of tokens that the whole mini-batch feeds the model."""
    pack_multiple: int
    domains: list[str]
    target_layout: list[tuple[str, np.dtype, tuple[int, ...]]]
    """The name, type and shape of each target field, which a rank without examples cannot see for itself."""
    prompt_inputs: dict[str, dict[int, InputField]]
    """By name and then by group, the input fields of the prompts. Only fields that every example has are here."""


def lengths_of(examples: Iterable[Example]) -> list[SampleLengths]:
    return [SampleLengths(example.sample.group, len(example.sample.prompt_ids), example.span) for example in examples]


def split_over_ranks(examples: Sequence[Example], rules: PackingRules) -> list[RankBatch]:
    first_indices = np.cumsum([0, *(example.length for example in examples)]).tolist()
    row_weight = 1 / sum(example.fed_tokens for example in examples)
    domains = sorted({example.sample.domain for example in examples} - {""})
    target_layout = [(name, each.dtype, each.shape[1:]) for name, each in examples[0].target_fields().items()]
    prompt_inputs = _prompt_inputs(examples)
    batches = []
    for plans in plan_packs(lengths_of(examples), rules):
        own = {member: _stripped(examples[member]) for plan in plans for run in plan for member in run.members}
        # A rank without examples still pads, and must do so as the others do.
        groups = {example.sample.group for example in own.values()} or {examples[0].sample.group}
        batch = RankBatch(
            plans=plans,
            examples=own,
            first_indices={member: first_indices[member] for member in own},
            row_weight=row_weight,
            pack_multiple=rules.pack_multiple,
            domains=domains,
            target_layout=target_layout,
            prompt_inputs={name: {group: each[group] for group in groups} for name, each in prompt_inputs.items()},
        )
        batches.append(batch)
    return batches


def _prompt_inputs(examples: Sequence[Example]) -> dict[str, dict[int, InputField]]:
    """All copies of a prompt take its group's first sample's values, or sharing the prompt would change the loss."""
    found: dict[str, dict[int, InputField]] = {name: {} for name in examples[0].input_fields()}
    for example in examples:
        fields = example.input_fields()
        found = {name: by_group for name, by_group in found.items() if name in fields}
        for name, by_group in found.items():
            values = fields[name]
            if isinstance(values, np.ndarray):  # Remote values are cut by the rank that fetches them.
                values = values[: len(example.sample.prompt_ids)]
            by_group.setdefault(example.sample.group, values)
    return found


def _stripped(example: Example) -> Example:
    """Without what the ranks never read."""
    sample = replace(
        example.sample, text=None, extracted=None, reason=None, versions=None, token_rewards=None, parts={}
    )
    return replace(example, sample=sample)
