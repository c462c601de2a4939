"""What `trainer.share_prompts=auto` comes to: a prefix is shared where that saves more memory than it costs.

Sharing spares a rank the activations of some tokens, and makes its attention copy more rows of keys and values. Under
context parallelism, those rows are also what the ranks send each other. docs/parallelism.md derives the rule.
"""

import math

from moe.architecture import Architecture
from moe.attention import Attention
from moe.grouped_query import GroupedQuery
from moe.latent import Latent


def least_saving(model: Architecture, context_ranks: int, te_attention: bool) -> float:
    """The tokens that sharing must save, for each token that remains, to pay for its copies. It may be infinite."""
    key_values = sum(_key_values(spec.attention, te_attention) for spec in model.layer_specs)
    # A saved token is saved on one context rank, and a copy is made on each.
    copy_cost = context_ranks * key_values / _token_values(model)
    reads = 2 if context_ranks > 1 else 1  # Each of a rank's two chunks of a response reads the prompt.
    if not te_attention:  # Our kernels copy every sequence's keys once in any case.
        return 0.0 if (reads - 1) * copy_cost < 1 else math.inf
    # Unshared, Transformer Engine copies nothing. So saved >= copy_cost * (remaining + reads * saved) must hold.
    return copy_cost / (1 - reads * copy_cost) if reads * copy_cost < 1 else math.inf


def _key_values(attention: Attention, te_attention: bool) -> int:
    """The values in one copy of a token's keys and values. Our kernels repeat them for each query head."""
    if isinstance(attention, GroupedQuery):
        return 2 * (attention.kv_heads if te_attention else attention.heads) * attention.head_dim
    if isinstance(attention, Latent):
        return 2 * attention.heads * max(attention.key_dim, attention.value_dim)
    return 0


def _token_values(model: Architecture) -> int:
    """A token's activations, taken as the inputs and outputs of the layers' matrices that it passes through."""
    used = model.experts.top_k if model.experts else 0
    return sum(
        sum(shape)
        for part, shape in model.part_shapes().items()
        if part.layer is not None and len(shape) == 2 and (part.expert is None or part.expert < used)
    )
