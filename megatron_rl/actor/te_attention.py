"""Transformer Engine's attention over a pack, in which sequences may share a prefix.

A pack of whole sequences is the library's own case, and its ring passes the keys between context-parallel ranks. The
ring cannot take a shared prefix. In any other pack, each span therefore becomes one sequence of cross-attention: its
queries, over a copy of all the keys that they see, with the causal mask aligned to the last key.
"""

import sys
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from megatron_rl.actor.kernel_names import note_kernel
from megatron_rl.actor.kernels import Kernel, in_parts, offsets
from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.actor.packed_attention import gather_keys
from megatron_rl.actor.transfers import to_device
from megatron_rl.batching.planning import round_up
from megatron_rl.batching.shards import Span
from moe.grouped_query import GroupedQuery

_LIBRARY_MODULE = "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention"
_LENGTH_MULTIPLE = 64  # The longest lengths are only bounds, which the library itself rounds up to this.


class _MaskType(Enum):
    """Megatron passes a mask type's name to Transformer Engine, and its own enumeration lacks this one."""

    padding_causal_bottom_right = auto()


class TransformerEngineAttention(nn.Module):
    """Core attention by the module that `build` makes, behind the same RoPE as ours.

    One module takes both kinds of pack. With two, ranks whose packs differ would run different modules, and FP8's
    delayed scaling reduces over all ranks a buffer that has an entry for each module that has run.
    """

    def __init__(
        self,
        build: Callable[..., nn.Module],
        attention: GroupedQuery,
        pg_collection: ProcessGroupCollection,
        **options: Any,
    ) -> None:
        super().__init__()
        self._rope = attention.rope
        self._context_group = pg_collection.cp
        # As self-attention, the unfused backend would mask the keys by the lengths of the queries.
        self.attend = build(pg_collection=pg_collection, **options | {"attention_type": "cross"})

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: None, *, packed_seq_params: MicroBatch, **_: Any
    ) -> Tensor:
        batch = packed_seq_params
        rotate = batch.rotations(self._rope)
        if batch.has_whole_sequences:
            return self._over_sequences(batch, rotate(queries), rotate(keys), values.contiguous())
        keys, values = gather_keys(self._context_group, rotate(keys), values)
        parts = batch.once(_Spans, lambda: [_Spans(spans, queries.device) for spans in batch.span_parts])
        kernels: list[Kernel] = [partial(self._over_spans, spans) for spans in parts]
        return in_parts(batch.span_parts, kernels)(rotate(queries), keys, values, None)

    def _over_sequences(self, batch: MicroBatch, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        bounds = batch.segment_bounds
        longest = max(len(segment.rows) for segment in batch.state.pack.segments)
        group = self._context_group if self._context_group.size() > 1 else None
        # Naming the group turns context parallelism on again, after a pack that had it off.
        layout = PackedSeqParams("thd", bounds, bounds, bounds, bounds, longest, longest, cp_group=group)
        return self._run(queries, keys, values, AttnMaskType.causal, layout)

    def _over_spans(
        self, spans: "_Spans", queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        keys, values = (_CopyRows.apply(rows, spans.key_rows) for rows in (keys, values))
        return self._run(queries.contiguous(), keys, values, _MaskType.padding_causal_bottom_right, spans.layout)

    def _run(self, queries: Tensor, keys: Tensor, values: Tensor, mask_type: Enum, layout: PackedSeqParams) -> Tensor:
        output: Tensor = self.attend(queries, keys, values, None, attn_mask_type=mask_type, packed_seq_params=layout)
        note_kernel(_chosen_backend())
        return output


class _Spans:
    """Spans as Transformer Engine takes them. All layers share this."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        counts = ([span.queries for span in spans], [len(span.keys) for span in spans])
        key_rows = np.concatenate([span.keys for span in spans])
        self.key_rows, *bounds = to_device(device, key_rows, *map(offsets, counts))
        longest = [round_up(max(each), _LENGTH_MULTIPLE) for each in counts]
        # A size of 1 turns the library's context parallelism off, since every key is here already.
        self.layout = PackedSeqParams("thd", *bounds, *bounds, *longest, local_cp_size=1)


class _CopyRows(torch.autograd.Function):
    """`index_select`, whose backward pass adds up in fp32 the gradients of the many copies of a shared row."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, d_copies: Tensor) -> tuple[Tensor, None]:
        sums = d_copies.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, d_copies.float())
        return sums.to(d_copies.dtype), None


def _chosen_backend() -> str:
    """The backend of the library's latest call. It has no public way to ask, and a log line must not end a run."""
    chosen = getattr(sys.modules.get(_LIBRARY_MODULE), "_attention_backends", {})
    if chosen.get("use_flash_attention"):
        return f"FlashAttention {chosen.get('flash_attention_backend')} in Transformer Engine"
    if chosen.get("use_fused_attention"):
        return "cuDNN's fused attention in Transformer Engine"
    if chosen.get("use_unfused_attention"):
        return "unfused attention in Transformer Engine"
    return "an unknown backend of Transformer Engine"
