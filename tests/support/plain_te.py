"""A stand-in for Megatron's `TEDotProductAttention` that computes values on a CPU, one sequence at a time.

It follows the library's documented masks and its layout for context parallelism, and shares no code with the product.
tests/gpu/test_te_attention.py checks the same calls against the library's own Python.
"""

from contextlib import ExitStack
from itertools import pairwise
from unittest import mock

import torch
from torch import nn


class PlainTransformerEngine(nn.Module):
    def __init__(self, pg_collection, softmax_scale, attention_type, **_):
        super().__init__()
        assert attention_type == "cross"
        self._scale = softmax_scale
        self._ring = pg_collection.cp if pg_collection.cp.size() > 1 else None

    def forward(self, queries, keys, values, mask, attn_mask_type, packed_seq_params):
        from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region

        from megatron_rl.actor.kernel_names import note_kernel

        layout = packed_seq_params
        if layout.cp_group is not None:  # As in Megatron, either setting lasts until a later call changes it.
            self._ring = layout.cp_group
        elif layout.local_cp_size == 1:
            self._ring = None
        note_kernel(f"{attn_mask_type.name} in a ring" if self._ring else attn_mask_type.name)
        if not self._ring:
            return self._attend(queries, keys, values, attn_mask_type.name, layout)
        assert attn_mask_type.name == "causal"
        ranks = self._ring.size()
        sequences = [torch.arange(*ends).view(2 * ranks, -1) for ends in pairwise(layout.cu_seqlens_q.tolist())]
        held = [torch.cat([each[[rank, -1 - rank]].flatten() for each in sequences]) for rank in range(ranks)]
        in_order = torch.cat(held).argsort()
        whole = [gather_from_sequence_parallel_region(x, group=self._ring)[in_order] for x in (queries, keys, values)]
        return self._attend(*whole, "causal", layout)[held[self._ring.rank()]]

    def _attend(self, queries, keys, values, mask_type, layout):
        assert layout.cu_seqlens_q.dtype == layout.cu_seqlens_kv.dtype == torch.int32
        query_counts, key_counts = layout.cu_seqlens_q.diff().tolist(), layout.cu_seqlens_kv.diff().tolist()
        assert 0 < min(query_counts) <= max(query_counts) <= layout.max_seqlen_q
        assert max(key_counts) <= layout.max_seqlen_kv
        repeats = queries.shape[1] // keys.shape[1]
        outputs = []
        for q, k, v in zip(queries.split(query_counts), keys.split(key_counts), values.split(key_counts), strict=True):
            diagonal = {"causal": 0, "padding_causal_bottom_right": len(k) - len(q)}[mask_type]
            scores = self._scale * torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(repeats, 1))
            weights = scores.masked_fill(torch.ones(len(q), len(k)).tril(diagonal) == 0, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hij,jhd->ihd", weights, v.repeat_interleave(repeats, 1)))
        return torch.cat(outputs).flatten(1)


class PlainTeSwitch:
    """While it is on, this rank builds the `torch` backend's layers around our module for Transformer Engine."""

    def __init__(self, worker):
        self._worker, self._patches = worker, ExitStack()

    def turn(self, on):
        self._patches.close()
        if on:
            self._worker.connect()
            from megatron_rl.actor import grouped_query, te_attention

            def build(attention, **options):
                return te_attention.TransformerEngineAttention(PlainTransformerEngine, attention, **options)

            self._patches.enter_context(mock.patch.object(grouped_query, "PackedAttention", build))
