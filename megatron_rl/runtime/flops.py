"""Parameters and FLOPs. Only matrix products count, and causal attention counts the pairs that it does not mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from megatron_rl.batching.planning import SampleLengths
from moe.architecture import Architecture
from moe.weights import part_shapes

TRAINING_PASSES = 3
"""A backward pass costs two forward passes."""


@dataclass(frozen=True)
class Costs:
    parameters: int
    active_parameters: int
    """With only the experts that one token uses."""
    per_token: int
    per_pair: int
    per_target: int

    @classmethod
    def of(cls, model: Architecture) -> Self:
        shapes = part_shapes(model)
        used = model.experts.top_k if model.experts else 0
        active = {part: shape for part, shape in shapes.items() if part.expert is None or part.expert < used}
        in_layers = sum(prod(shape) for part, shape in active.items() if part.layer is not None and len(shape) == 2)
        counts = (sum(map(prod, each.values())) for each in (shapes, active))
        pair = 4 * model.layers * model.heads * model.head_dim
        target = 2 * model.vocab_size * model.hidden_size
        return cls(next(counts), next(counts), 2 * in_layers, pair, target)

    def forward(self, responses: Sequence[SampleLengths], share_prompts: bool, targets: int | None = None) -> float:
        """One pass. `targets` are the positions that reach the output head: by default, all the responses' tokens."""
        groups, prompts, lengths = np.array(responses, np.float64).T
        fed = lengths - 1  # A response's last token predicts nothing.
        computed = prompts[np.unique(groups, return_index=True)[1]] if share_prompts else prompts
        pairs = (computed * (computed + 1) / 2).sum() + (fed * (prompts + (fed + 1) / 2)).sum()
        head = self.per_target * (lengths.sum() if targets is None else targets)
        return float(self.per_token * (computed.sum() + fed.sum()) + self.per_pair * pairs + head)


def attention_pair_cost(model: Architecture) -> float:
    experts = model.experts
    width = experts.top_k * experts.width + experts.shared_width if experts else model.mlp_width
    linear = model.hidden_size * (2 * (model.heads + model.kv_heads) * model.head_dim + 3 * width)
    return 2 * model.heads * model.head_dim / linear
