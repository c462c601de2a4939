"""Attention over a pack's spans, by the best kernel that the device has."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.batching.shards import CPU_BLOCK_QUERIES, Rows, Span
from moe.architecture import Architecture

type Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values, each `[tokens, heads, head_dim]`, to a tensor shaped like the queries."""

_BLOCK_QUERIES = {"cpu": CPU_BLOCK_QUERIES, "cuda": 2048}


def attention_kernel(spans: Sequence[Span], model: Architecture, device: torch.device, dtype: torch.dtype) -> Kernel:
    has_flash = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if has_flash and dtype == torch.bfloat16 and model.head_dim % 8 == 0 and model.head_dim <= 256:
        return _VariableLength(spans, model.attention_scale, device)
    # On a CPU, attention over blocks this small is faster in fp32.
    return _Blocks(spans, model.attention_scale, device, dtype if device.type == "cuda" else torch.float32)


def offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)


class _VariableLength:
    """FlashAttention: one launch for the pack. Its causal mask aligns to the last key, which is what a span means."""

    def __init__(self, spans: Sequence[Span], scale: float, device: torch.device) -> None:
        queries = [span.queries for span in spans]
        keys = [len(span.keys) for span in spans]
        self._key_rows = torch.from_numpy(np.concatenate([span.keys for span in spans])).to(device)
        self._bounds = (offsets(queries, device), offsets(keys, device), max(queries), max(keys))
        self._scale = scale

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        # torch 2.11 cannot share key heads between query heads here.
        repeats = queries.shape[1] // keys.shape[1]
        keys, values = (
            _take(rows, self._key_rows, rows.dtype).repeat_interleave(repeats, 1) for rows in (keys, values)
        )
        output = varlen_attn(queries.contiguous(), keys, values, *self._bounds, scale=self._scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output


class _Blocks:
    """Neighbouring short spans run as one masked block, so their shared prompt is read once and nothing is padded."""

    def __init__(self, spans: Sequence[Span], scale: float, device: torch.device, dtype: torch.dtype) -> None:
        blocks = [_merge(block) for block in _neighbours(spans, _BLOCK_QUERIES[device.type])]
        self._query_counts = [queries for queries, _, _ in blocks]
        self._key_counts = [len(keys) for _, keys, _ in blocks]
        self._key_rows = torch.from_numpy(np.concatenate([keys for _, keys, _ in blocks])).to(device)
        self._masks = [None if mask is None else mask.to(device, dtype) for _, _, mask in blocks]
        self._scale = scale
        self._dtype = dtype

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        blocks = [queries.to(self._dtype).split(self._query_counts)]
        blocks += [_take(rows, self._key_rows, self._dtype).split(self._key_counts) for rows in (keys, values)]
        outputs = []
        for *block, mask in zip(*blocks, self._masks, strict=True):
            q, k, v = (rows.transpose(0, 1)[None] for rows in block)
            output = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=self._scale, enable_gqa=True
            )
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs).to(queries.dtype)


def _take(rows: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
    # Through fp32, because backward adds up one gradient for each response that read a prompt row.
    return rows.float().index_select(0, index).to(dtype)


def _neighbours(spans: Sequence[Span], max_queries: int) -> Iterator[list[Span]]:
    block: list[Span] = []
    queries = 0
    for span in spans:
        if block and queries + span.queries > max_queries:
            yield block
            block = []
            queries = 0
        block.append(span)
        queries += span.queries
    yield block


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
