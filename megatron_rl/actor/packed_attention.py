"""Our softmax attention over a pack, in which sequences may share a prefix."""

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.actor.micro_batch import MicroBatch
from moe.dot_product import DotProduct


def attend(
    batch: MicroBatch,
    dot_product: DotProduct,
    context_group: dist.ProcessGroup,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of this rank's rotated queries over the keys of all context-parallel ranks."""
    keys, values = gather_keys(context_group, keys, values)
    return batch.kernels(dot_product, queries.shape[-1], sinks is not None)(queries, keys, values, sinks)


def gather_keys(context_group: dist.ProcessGroup, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values of all context-parallel ranks, in rank order."""
    if context_group.size() > 1:
        both = gather_from_sequence_parallel_region(torch.stack([keys, values], 1), group=context_group)
        keys, values = both.unbind(1)
    return keys, values
