"""Quantises weights to block-scaled FP8, in the format of DeepSeek-V3's checkpoint."""

from collections.abc import Collection, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.weights import BLOCK, SCALES_SUFFIX, Bucket, StoredTensor, scales_shape

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max
_NEGLIGIBLE = 1e-30  # Below this, a block's multiplier could overflow. Such a block becomes zeros.
_VALUES_AT_ONCE = 1 << 24
SCRATCH_BYTES = 8 * _VALUES_AT_ONCE
"""The most that quantising needs beside a tensor and its result."""

# Latent attention's `kv_up` is left out, since an engine folds it into the queries and the output in bf16. So are the
# gated delta net's `delta_beta` and `delta_decay`, which have one row for each head.
_PROJECTIONS = {
    "attention": ("q", "q_gate", "k", "v", "o", "q_down", "q_up", "kv_down"),
    "delta": ("delta_q", "delta_k", "delta_v", "delta_gate", "delta_out"),
    **{kind: (f"{kind}_gate", f"{kind}_up", f"{kind}_down") for kind in ("dense", "shared", "expert")},
}
MODULE_OF_ROLE = {role: module for module, roles in _PROJECTIONS.items() for role in roles}
"""The parts that may be quantised, and the kind of module that each belongs to."""


def projections(table: Mapping[str, StoredTensor], without: Collection[str] = ()) -> frozenset[str]:
    """The names of the tensors that are quantised, if these kinds of module are not."""
    roles = {role for role, module in MODULE_OF_ROLE.items() if module not in without}
    return frozenset(name for name, stored in table.items() if next(iter(stored.parts)).role in roles)


def quantize_into(weights: Tensor, values: Tensor, scales: Tensor) -> None:
    """Fill `values` and `scales`, whose product is then about `weights`: a matrix, or a matrix for each expert."""
    for source, target, own_scales in _slabs(weights, values, scales):
        blocks = _as_blocks(source)
        largest = torch.linalg.vector_norm(blocks, torch.inf, dim=(1, 3), keepdim=True).float()
        multipliers = torch.where(largest > _NEGLIGIBLE, _LARGEST / largest, 1.0)
        target.copy_(_as_matrix(blocks * multipliers, source.shape))
        own_scales.copy_(multipliers.reciprocal().view(own_scales.shape))


def quantize(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The FP8 values and their fp32 scales."""
    values = weights.new_empty(weights.shape, dtype=FP8)
    scales = weights.new_empty(scales_shape(tuple(weights.shape)), dtype=torch.float32)
    quantize_into(weights, values, scales)
    return values, scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    weights = values.new_empty(values.shape, dtype=dtype)
    for source, target, own_scales in _slabs(values, weights, scales):
        blocks = _as_blocks(source.float()).mul_(own_scales[:, None, :, None])
        target.copy_(_as_matrix(blocks, source.shape))
    return weights


def quantized_bucket(bucket: Bucket, names: Collection[str]) -> Bucket:
    """The bucket with each tensor of these names in FP8, followed by its scales."""
    result: Bucket = []
    for name, tensor in bucket:
        if name in names:
            result += zip((name, name + SCALES_SUFFIX), quantize(tensor), strict=True)
        else:
            result.append((name, tensor))
    return result


def _slabs(source: Tensor, target: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Views of whole rows of blocks, so that a large tensor never exists in fp32 all at once."""
    if source.dim() > 2:
        for matrices in zip(source, target, scales, strict=True):
            yield from _slabs(*matrices)
        return
    count = max(1, _VALUES_AT_ONCE // (BLOCK * source.shape[1]))
    yield from zip(source.split(count * BLOCK), target.split(count * BLOCK), scales.split(count), strict=True)


def _as_blocks(matrix: Tensor) -> Tensor:
    """As `[blocks down, BLOCK, blocks across, BLOCK]`. Zeros complete the blocks at the edges."""
    rows, columns = matrix.shape
    if rows % BLOCK or columns % BLOCK:
        matrix = F.pad(matrix, (0, -columns % BLOCK, 0, -rows % BLOCK))
    return matrix.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))


def _as_matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]
