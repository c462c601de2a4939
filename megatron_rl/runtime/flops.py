"""Parameters and FLOPs. Only matrix products count, and causal attention counts the pairs that it does not mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from megatron_rl.batching.planning import SampleLengths
from moe.architecture import Architecture

TRAINING_PASSES = 3
"""A backward pass costs two forward passes."""


@dataclass(frozen=True)
class Costs:
    """A model's parameter counts, and the FLOPs of its forward pass."""

    parameters: int
    active_parameters: int
    """The parameters that one token uses, which leaves out the experts that it does not choose."""
    per_token: int
    """The FLOPs of one token in the layers' weight matrices."""
    per_pair: int
    """The FLOPs of one query attending to one key, in all layers."""
    per_target: int
    """The FLOPs of one token in the output head."""

    @classmethod
    def of(cls, model: Architecture) -> Self:
        shapes = model.part_shapes()
        used = model.experts.top_k if model.experts else 0
        active = {part: shape for part, shape in shapes.items() if part.expert is None or part.expert < used}
        in_layers = sum(prod(shape) for part, shape in active.items() if part.layer is not None and len(shape) == 2)
        return cls(
            parameters=sum(map(prod, shapes.values())),
            active_parameters=sum(map(prod, active.values())),
            per_token=2 * in_layers,
            per_pair=sum(spec.attention.pair_flops() for spec in model.layer_specs),
            per_target=2 * model.vocab_size * model.hidden_size,
        )

    def forward(self, responses: Sequence[SampleLengths], share_prompts: bool, targets: int | None = None) -> float:
        """The FLOPs of one pass. `targets` positions reach the output head: by default, all the responses' tokens."""
        groups, prompts, lengths = np.array(responses, np.float64).T
        fed = lengths - 1  # A response's last token predicts nothing.
        computed = prompts[np.unique(groups, return_index=True)[1]] if share_prompts else prompts
        pairs = (computed * (computed + 1) / 2).sum() + (fed * (prompts + (fed + 1) / 2)).sum()
        head = self.per_target * (lengths.sum() if targets is None else targets)
        return float(self.per_token * (computed.sum() + fed.sum()) + self.per_pair * pairs + head)


def attention_pair_cost(model: Architecture) -> float:
    """The cost of one query attending to one key, where one token through the attention and MLP weights costs 1."""
    costs = Costs.of(model)
    routers = 2 * model.hidden_size * model.experts.count * len(model.experts.layers) if model.experts else 0
    return costs.per_pair / (costs.per_token - routers)
