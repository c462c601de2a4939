"""A Triton kernel for one query token in each row over a paged cache. It reads only the keys that a row sees.

The lengths are read on the GPU, so one CUDA graph serves rows of any length. With few rows, each row's keys are split
over several programs, as in "Flash-Decoding for long-context inference" (Dao, Haziza, Massa and Sizov, 2023).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.dot_product import DotProduct, softmax_with_sinks
from moe.pages import PAGE_TOKENS, PageTable

_SMALLEST_TILE = 16  # Of each side of a `tl.dot`.
_KEY_TILE_BYTES = 16384
_ENOUGH_PROGRAMS = 512  # A few for each of a large GPU's multiprocessors.
_MOST_SPLITS = 16


def paged_attention(
    queries: Tensor, cache: Tensor, table: PageTable, dot_product: DotProduct, sinks: Tensor | None
) -> Tensor:
    """`queries` is `[rows, heads, head_dim]`, and `cache` is `[tokens, keys and values, kv_heads, head_dim]`."""
    rows, heads, head_dim = queries.shape
    kv_heads = cache.shape[2]
    head_tiles = kv_heads * triton.cdiv(heads // kv_heads, _SMALLEST_TILE)
    splits = min(_MOST_SPLITS, triton.cdiv(_ENOUGH_PROGRAMS, rows * head_tiles))
    outputs = queries.new_empty(rows, heads, splits, head_dim, dtype=torch.float32)
    log_sums = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    attend_to_split[rows, head_tiles, splits](
        queries.contiguous(),
        cache,
        table.pages,
        table.prompt_lengths.contiguous(),
        table.lengths.contiguous(),
        outputs,
        log_sums,
        table.pages.stride(0),
        **constants(heads, cache, dot_product),
        **launch_options(head_dim),
    )
    weights = softmax_with_sinks(log_sums, None if sinks is None else sinks[:, None])
    return (weights[..., None] * outputs).sum(2).to(queries.dtype)


def constants(heads: int, cache: Tensor, dot_product: DotProduct) -> dict[str, Any]:
    """The arguments that the kernel is compiled for."""
    _, parts, kv_heads, head_dim = cache.shape
    width = max(_SMALLEST_TILE, triton.next_power_of_2(head_dim))
    return {
        "SCALE": float(dot_product.scale),
        "SOFT_CAP": float(dot_product.soft_cap or 0),
        "WINDOW": dot_product.window or 0,
        "PARTS": parts,
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "HEAD_DIM": head_dim,
        "PAGE": PAGE_TOKENS,
        "TILE_HEADS": _SMALLEST_TILE,
        "TILE_KEYS": max(_SMALLEST_TILE, min(64, _KEY_TILE_BYTES // (width * cache.itemsize))),
        "TILE_DIM": width,
    }


def launch_options(head_dim: int) -> dict[str, int]:
    """A latent vector's tiles need more registers, and leave no shared memory for loading ahead."""
    return {"num_warps": 8, "num_stages": 1} if head_dim > 256 else {"num_warps": 4, "num_stages": 2}


@triton.jit
def attend_to_split(
    queries: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    prompt_lengths: tl.tensor,
    lengths: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    pages_stride: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    PARTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """Some query heads of one key-value head, over one split of a row's keys: their output and their log-sum-exp."""
    row = tl.program_id(0)
    kv_head = tl.program_id(1) % KV_HEADS
    in_group = tl.program_id(1) // KV_HEADS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    heads = (row * KV_HEADS + kv_head) * GROUP + in_group
    dims = tl.arange(0, TILE_DIM)[None, :]
    is_query = (in_group < GROUP)[:, None] & (dims < HEAD_DIM)
    query = tl.load(queries + heads[:, None] * HEAD_DIM + dims, is_query, 0.0)

    length = tl.load(lengths + row).to(tl.int32)
    prompt_length = tl.load(prompt_lengths + row).to(tl.int32)
    gap = (PAGE - prompt_length % PAGE) % PAGE
    first_seen = tl.maximum(length - WINDOW, 0) if WINDOW > 0 else 0
    split_keys = tl.cdiv(tl.cdiv(length - first_seen, tl.num_programs(2)), TILE_KEYS) * TILE_KEYS
    start = first_seen + tl.program_id(2) * split_keys
    stop = tl.minimum(start + split_keys, length)

    highest = tl.full([TILE_HEADS], float("-inf"), tl.float32)
    total = tl.zeros([TILE_HEADS], tl.float32)
    output = tl.zeros([TILE_HEADS, TILE_DIM], tl.float32)
    for first in range(start, stop, TILE_KEYS):
        positions = first + tl.arange(0, TILE_KEYS)
        is_seen = positions < stop
        listed = tl.where(positions < prompt_length, positions, positions + gap)
        places = tl.load(pages + row * pages_stride + listed // PAGE, is_seen, 0) * PAGE + listed % PAGE
        addresses = cache + ((places * PARTS * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dims
        is_key = is_seen[:, None] & (dims < HEAD_DIM)
        keys = tl.load(addresses, is_key, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * SCALE
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(2 * scores / SOFT_CAP) - 1)  # That is tanh.
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        shrink = tl.exp(highest - new_highest)
        weights = tl.exp(scores - new_highest[:, None])
        values = tl.load(addresses + KV_HEADS * HEAD_DIM, is_key, 0.0) if PARTS == 2 else keys
        output = output * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total = total * shrink + tl.sum(weights, 1)
        highest = new_highest

    total = tl.where(total == 0, 1.0, total)  # A split without keys gets a log-sum of -inf, and so no weight.
    results = heads * tl.num_programs(2) + tl.program_id(2)
    tl.store(outputs + results[:, None] * HEAD_DIM + dims, output / total[:, None], is_query)
    tl.store(log_sums + results, highest + tl.log(total), in_group < GROUP)
