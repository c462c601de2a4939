"""Softmax attention over a pack's spans, by the best kernel that the device has."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import constrained_batches
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_rl.actor.kernel_names import note_kernel
from megatron_rl.actor.transfers import to_device
from megatron_rl.batching.packs import Rows
from megatron_rl.batching.shards import CPU_BLOCK_QUERIES, Span
from megatron_rl.runtime.activations import GPU_MASKED_QUERIES
from moe.dot_product import DotProduct

type Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes queries, keys and values, each `[tokens, heads, head_dim]`, and each query head's sink, if it has one."""

_BLOCK_QUERIES = {"cpu": CPU_BLOCK_QUERIES, "cuda": 2048}
_MASKED_QUERIES = {"cpu": 256, "cuda": GPU_MASKED_QUERIES}
_KEYS_PER_ROW = 2


def attention_kernel(
    spans: Sequence[Span],
    device: torch.device,
    dtype: torch.dtype,
    dot_product: DotProduct,
    head_dim: int,
    has_sinks: bool = False,
) -> Kernel:
    has_flash = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if has_flash and dtype == torch.bfloat16 and head_dim % 8 == 0 and head_dim <= 256 and not dot_product.soft_cap:
        return flash_kernel(spans, device, dot_product)
    # On a CPU, attention over blocks this small is faster in fp32.
    return _block_kernel(spans, device, dtype if device.type == "cuda" else torch.float32, dot_product, has_sinks)


def split_spans(spans: Sequence[Span], pack_rows: int) -> list[Sequence[Span]]:
    """The spans in parts, each of which reads at most twice the pack's rows of keys."""
    limit = _KEYS_PER_ROW * pack_rows
    return list(constrained_batches(spans, limit, get_len=lambda span: len(span.keys), strict=False))


def in_parts(parts: Sequence[Sequence[Span]], kernels: Sequence[Kernel]) -> Kernel:
    """One kernel from one for each part, for spans that between them may read each key very many times.

    A kernel copies each span's keys and saves the copies. An episode that branches at every turn would so need memory
    for all its turns' contexts. Here only one part's copies exist at a time, and the backward pass makes them again.
    """
    query_counts = [sum(span.queries for span in part) for part in parts]

    def kernel(queries: Tensor, *others: Tensor | None) -> Tensor:
        pairs = zip(kernels, queries.split(query_counts), strict=True)
        return torch.cat([checkpoint(*pair, *others, use_reentrant=False, preserve_rng_state=False) for pair in pairs])

    return kernel if len(parts) > 1 else kernels[0]


def kernel_in_parts(parts: Sequence[Sequence[Span]], *options: Any) -> Kernel:
    """`attention_kernel`, over these parts of `split_spans`."""
    return in_parts(parts, [attention_kernel(part, *options) for part in parts])


def offsets(lengths: Sequence[int]) -> NDArray[np.int32]:
    """The cumulative lengths from 0, as FlashAttention's `cu_seqlens`."""
    return np.cumsum([0, *lengths], dtype=np.int32)


def flash_kernel(spans: Sequence[Span], device: torch.device, dot_product: DotProduct) -> Kernel:
    """FlashAttention: one launch for the pack. Its causal mask aligns to the last key, which is what a span means."""
    note_kernel("PyTorch's FlashAttention")
    spans = [_within(dot_product.window, span) for span in spans]
    query_counts = [span.queries for span in spans]
    key_counts = [len(span.keys) for span in spans]
    all_keys = np.concatenate([span.keys for span in spans])
    key_rows, query_bounds, key_bounds = to_device(device, all_keys, offsets(query_counts), offsets(key_counts))
    bounds = (query_bounds, key_bounds, max(query_counts), max(key_counts))
    options: dict[str, Any] = {"scale": dot_product.scale, "window_size": ((dot_product.window or 0) - 1, 0)}

    def kernel(queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        # torch 2.11 cannot share key heads between query heads here.
        repeats = queries.shape[1] // keys.shape[1]
        keys, values = (_take(rows, key_rows, rows.dtype).repeat_interleave(repeats, 1) for rows in (keys, values))
        if sinks is not None:
            return _FlashWithSinks.apply(queries.contiguous(), keys, values, sinks, bounds, options)
        output = varlen_attn(queries.contiguous(), keys, values, *bounds, **options)
        assert isinstance(output, Tensor)
        return output

    return kernel


class _FlashWithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, so it shrinks FlashAttention's output by a known factor.

    The kernel's backward pass rebuilds the weights from the log of that denominator. Given the larger denominator and
    the shrunken output, it returns the gradients of attention with sinks.
    """

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor, bounds: Any, options: dict[str, Any]
    ) -> Tensor:
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        output, log_total = varlen_attn(queries, keys, values, *bounds, return_aux=AuxRequest(lse=True), **options)
        with_sinks = torch.logaddexp(log_total, sinks.float()[:, None])  # [heads, tokens]
        output *= (log_total - with_sinks).exp().T[..., None]
        ctx.save_for_backward(queries, keys, values, sinks, output, with_sinks)
        ctx.bounds = bounds
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, sinks, output, with_sinks = ctx.saved_tensors
        window = list(ctx.options["window_size"])
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=queries.device)
        tensors = (d_output.contiguous(), queries, keys, values, output, with_sinks)
        gradients = torch.ops.torch_attn._varlen_attn_backward(
            *tensors, *ctx.bounds, window == [-1, 0], no_dropout, ctx.options["scale"], window
        )
        sink_weights = (sinks.float()[:, None] - with_sinks).exp()
        d_sinks = -(sink_weights * (d_output.float() * output).sum(-1).T).sum(1)
        return *gradients, d_sinks.to(sinks.dtype), None, None


def _block_kernel(
    spans: Sequence[Span], device: torch.device, dtype: torch.dtype, dot_product: DotProduct, has_sinks: bool
) -> Kernel:
    """torch's own attention. Neighbouring short spans run as one masked block, so a shared prompt is read once."""
    writes_scores = has_sinks or dot_product.soft_cap is not None
    note_kernel("masked blocks with their scores written out" if writes_scores else "PyTorch's SDPA in masked blocks")
    needs_masks = writes_scores or dot_product.window is not None
    limit = _BLOCK_QUERIES[device.type]
    if needs_masks:  # A mask has an entry for each query and key, so long spans are cut up.
        longest = _MASKED_QUERIES[device.type]
        spans = [_within(dot_product.window, piece) for span in spans for piece in _cut(span, longest)]
        limit = min(limit, longest)
    blocks = list(constrained_batches(spans, limit, get_len=lambda span: span.queries, strict=False))
    block_keys, masks = zip(*(_merge(block, dot_product, needs_masks, device) for block in blocks), strict=True)
    if not writes_scores:
        masks = tuple(None if each is None else torch.where(each, 0.0, -torch.inf).to(dtype) for each in masks)
    query_counts = [sum(span.queries for span in block) for block in blocks]
    key_counts = [len(rows) for rows in block_keys]
    [key_rows] = to_device(device, np.concatenate(block_keys))

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        if writes_scores:  # They are computed again in the backward pass, so only one block's exist at a time.
            return checkpoint(dot_product, q, k, v, mask, sinks, use_reentrant=False, preserve_rng_state=False)
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=dot_product.scale, enable_gqa=True
        )

    def kernel(queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        inputs = [queries.to(dtype).split(query_counts)]
        inputs += [_take(rows, key_rows, dtype).split(key_counts) for rows in (keys, values)]
        outputs = []
        for *block, mask in zip(*inputs, masks, strict=True):
            q, k, v = (rows.transpose(0, 1)[None] for rows in block)
            outputs.append(attend(q, k, v, mask, sinks).squeeze(0).transpose(0, 1))
        return torch.cat(outputs).to(queries.dtype)

    return kernel


def _take(rows: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
    # Through fp32, because backward adds up one gradient for each span that read a shared row.
    return rows.float().index_select(0, index).to(dtype)


def _cut(span: Span, longest: int) -> Iterator[Span]:
    """The span as consecutive spans of at most this many queries."""
    earlier_keys = len(span.keys) - span.queries
    for start in range(0, span.queries, longest):
        stop = min(start + longest, span.queries)
        yield Span(stop - start, span.keys[: earlier_keys + stop])


def _within(window: int | None, span: Span) -> Span:
    """The span without the keys that lie before even its first query's window."""
    return span if window is None else Span(span.queries, span.keys[-(span.queries + window - 1) :])


def _merge(
    spans: Sequence[Span], dot_product: DotProduct, needs_mask: bool, device: torch.device
) -> tuple[Rows, Tensor | None]:
    """A block's keys, and which of them each query sees. No mask means plain causal attention."""
    if not needs_mask and len(spans) == 1 and spans[0].queries == len(spans[0].keys):
        return spans[0].keys, None
    keys = np.unique(np.concatenate([span.keys for span in spans]))
    counts = [span.queries for span in spans]
    # For each span, each key's position, counted like the block's queries. Other spans' keys come after them all.
    positions = np.full((len(spans), len(keys)), sum(counts), np.int32)
    for own, span, end in zip(positions, spans, np.cumsum(counts), strict=True):
        own[np.searchsorted(keys, span.keys)] = np.arange(end - len(span.keys), end)
    key_positions, span_of_query = to_device(device, positions, np.repeat(np.arange(len(spans)), counts))
    queries = torch.arange(sum(counts), dtype=torch.int32, device=device)
    return keys, dot_product.sees(queries[:, None] - key_positions[span_of_query])
