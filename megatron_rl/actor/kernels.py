"""Attention over a pack's spans, by the best kernel that the device has."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import constrained_batches
from torch import Tensor

from megatron_rl.batching.shards import CPU_BLOCK_QUERIES, Rows, Span

type Kernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Takes queries, keys and values, each `[tokens, heads, head_dim]`, and the softmax scale."""

_BLOCK_QUERIES = {"cpu": CPU_BLOCK_QUERIES, "cuda": 2048}


def attention_kernel(spans: Sequence[Span], device: torch.device, dtype: torch.dtype, head_dim: int) -> Kernel:
    has_flash = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if has_flash and dtype == torch.bfloat16 and head_dim % 8 == 0 and head_dim <= 256:
        return _flash_kernel(spans, device)
    # On a CPU, attention over blocks this small is faster in fp32.
    return _block_kernel(spans, device, dtype if device.type == "cuda" else torch.float32)


def offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    """The cumulative lengths from 0, as FlashAttention's `cu_seqlens`."""
    return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)


def _flash_kernel(spans: Sequence[Span], device: torch.device) -> Kernel:
    """FlashAttention: one launch for the pack. Its causal mask aligns to the last key, which is what a span means."""
    query_counts = [span.queries for span in spans]
    key_counts = [len(span.keys) for span in spans]
    key_rows = torch.from_numpy(np.concatenate([span.keys for span in spans])).to(device)
    bounds = (offsets(query_counts, device), offsets(key_counts, device), max(query_counts), max(key_counts))

    def kernel(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        # torch 2.11 cannot share key heads between query heads here.
        repeats = queries.shape[1] // keys.shape[1]
        keys, values = (_take(rows, key_rows, rows.dtype).repeat_interleave(repeats, 1) for rows in (keys, values))
        output = varlen_attn(queries.contiguous(), keys, values, *bounds, scale=scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output

    return kernel


def _block_kernel(spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> Kernel:
    """torch's own attention. Neighbouring short spans run as one masked block, so a shared prompt is read once."""
    neighbours = constrained_batches(
        spans, _BLOCK_QUERIES[device.type], get_len=lambda span: span.queries, strict=False
    )
    query_counts, block_keys, masks = zip(*map(_merge, neighbours), strict=True)
    key_counts = [len(rows) for rows in block_keys]
    key_rows = torch.from_numpy(np.concatenate(block_keys)).to(device)
    device_masks = [None if mask is None else mask.to(device, dtype) for mask in masks]

    def kernel(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        blocks = [queries.to(dtype).split(query_counts)]
        blocks += [_take(rows, key_rows, dtype).split(key_counts) for rows in (keys, values)]
        outputs = []
        for *block, mask in zip(*blocks, device_masks, strict=True):
            q, k, v = (rows.transpose(0, 1)[None] for rows in block)
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs).to(queries.dtype)

    return kernel


def _take(rows: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
    # Through fp32, because backward adds up one gradient for each response that read a prompt row.
    return rows.float().index_select(0, index).to(dtype)


def _merge(spans: Sequence[Span]) -> tuple[int, Rows, Tensor | None]:
    """A block's query count, its keys and its additive mask. No mask means plain causal attention."""
    if len(spans) == 1 and spans[0].queries == len(spans[0].keys):
        return spans[0].queries, spans[0].keys, None
    keys = np.unique(np.concatenate([span.keys for span in spans]))
    masks = []
    for span in spans:
        first_seen_by = np.full(len(keys), span.queries)
        first_seen_by[np.searchsorted(keys, span.keys)] = np.arange(span.queries - len(span.keys), span.queries)
        masks.append(np.arange(span.queries)[:, None] >= first_seen_by)
    visible = torch.from_numpy(np.concatenate(masks))
    return len(visible), keys, torch.where(visible, 0.0, -torch.inf)
