"""Presents a quantised tensor and its scales as one plain tensor, of which only the slice that is read is computed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import product
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from more_itertools import always_iterable, padded
from torch import Tensor

from moe.errors import ModelError
from moe.quantization import Block, Quantization
from moe.weight_files import LazyTensor

_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_SCALE_TYPES = ("F32", "BF16", "F16", "F8_E8M0", "U8")
# They serve only to quantise activations and the KV cache, which the trainer does not do.
_ACTIVATION_SCALES = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)
_FP4_VALUES = torch.cat([_E2M1, -_E2M1])
_FP4_PAIRS = torch.cartesian_prod(_FP4_VALUES, _FP4_VALUES).flip(1)
"""The two values in each possible byte. The low four bits come first."""
_MXFP4_BLOCK = 32
_CACHED_VALUES = 1 << 18


class QuantizedTensor(ABC):
    """A matrix, or a matrix for each expert. It counts as bf16, though a slice may have more precision."""

    def __init__(self, values: LazyTensor, scales: LazyTensor) -> None:
        self._values = values
        self._scales = scales

    def get_dtype(self) -> str:
        return "BF16"

    @abstractmethod
    def get_shape(self) -> list[int]: ...

    def __getitem__(self, index: Any) -> Tensor:
        given = [] if index is ... else list(always_iterable(index))
        *experts, rows, columns = padded(given, slice(None), len(self.get_shape()))
        return self._read(experts, rows, columns)

    @abstractmethod
    def _read(self, experts: Sequence[int | slice], rows: slice, columns: slice) -> Tensor: ...


class _Blocking(NamedTuple):
    """How an FP8 tensor is cut into blocks that share a scale."""

    height: int
    """The rows that were quantised as one matrix."""
    block: tuple[int, int]
    grid: tuple[int, ...]
    """The number of blocks along each dimension."""


def _find_blocking(name: str, shape: Sequence[int], scales: Sequence[int], blocks: Sequence[Block]) -> _Blocking:
    """Tries each of `blocks`, until one gives the shape that the scales have."""
    *experts, rows, columns = shape
    # When transformers fuses quantised gate and up projections, each keeps its own blocks.
    heights = [rows // 2, rows] if name.endswith("gate_up_proj") else [rows]
    for (block_rows, block_columns), height in product(blocks, heights):
        block = (block_rows or height, block_columns or columns)
        grid = (*experts, rows // height * ceil(height / block[0]), ceil(columns / block[1]))
        if _squeezed(grid) == _squeezed(scales):
            return _Blocking(height, block, grid)
    raise ModelError(f"the scales of {name} have shape {tuple(scales)}, but config.json implies {grid}")


class _Fp8Tensor(QuantizedTensor):
    """FP8 values with a scale for each block. Slices are in fp32, so that a float32 run rounds nothing."""

    def __init__(self, name: str, values: LazyTensor, scales: LazyTensor, blocks: Sequence[Block]) -> None:
        super().__init__(values, scales)
        if scales.get_dtype() not in _SCALE_TYPES:
            raise ModelError(f"the scales of {name} are stored as {scales.get_dtype()}, which is not implemented")
        if len(values.get_shape()) < 2:
            raise ModelError(f"{name} is stored as FP8, but is not a matrix")
        self._blocking = _find_blocking(name, values.get_shape(), scales.get_shape(), blocks)

    def get_shape(self) -> list[int]:
        return self._values.get_shape()

    def _read(self, experts: Sequence[int | slice], rows: slice, columns: slice) -> Tensor:
        height = self._blocking.height
        block_rows, block_columns = self._blocking.block
        row_numbers = torch.arange(self.get_shape()[-2])[rows]
        column_numbers = torch.arange(self.get_shape()[-1])[columns]
        earlier_blocks = row_numbers // height * ceil(height / block_rows)
        scales = _as_factors(self._scales[...].reshape(self._blocking.grid)[*experts, ...])
        scales = scales.index_select(-1, column_numbers // block_columns)
        scales = scales.index_select(-2, earlier_blocks + row_numbers % height // block_rows)
        return _multiply(scales, self._values[*experts, rows, columns])


class _Mxfp4Tensor(QuantizedTensor):
    """gpt-oss's experts: 4-bit floats, and a power of two for each 32. bf16 holds their products exactly.

    They are stored as `[experts, out, in / 32, 16 bytes]`, while the unquantised tensor is `[experts, in, out]`.
    """

    def __init__(self, name: str, values: LazyTensor, scales: LazyTensor) -> None:
        super().__init__(values, scales)
        are_bytes = values.get_dtype() == "U8" and scales.get_dtype() in ("U8", "F8_E8M0")
        if not are_bytes or len(scales.get_shape()) < 2 or values.get_shape() != [*scales.get_shape(), 16]:
            found = [f"{each.get_dtype()} {tuple(each.get_shape())}" for each in (values, scales)]
            raise ModelError(f"{name} has blocks of {found[0]} and scales of {found[1]}, which is not MXFP4")

    def get_shape(self) -> list[int]:
        *experts, outputs, blocks = self._scales.get_shape()
        return [*experts, blocks * _MXFP4_BLOCK, outputs]

    def _read(self, experts: Sequence[int | slice], rows: slice, columns: slice) -> Tensor:
        values = F.embedding(self._values[*experts, columns].int(), _FP4_PAIRS).flatten(-2)
        values *= _as_factors(self._scales[*experts, columns]).bfloat16().unsqueeze(-1)
        return values.flatten(-2)[..., rows].mT


def dequantized(stored: Mapping[str, LazyTensor], quantization: Quantization | None) -> dict[str, LazyTensor]:
    """The tensors that the unquantised checkpoint would have, under their names there."""
    tensors = dict(stored)
    for name, values in stored.items():
        if values.get_dtype() in _FP8_TYPES:
            if not (quantization and quantization.format == "FP8"):
                raise ModelError(f"{name} is stored as FP8, but config.json has no quantization_config that says so")
            # Despite its name, weight_scale_inv is a factor too.
            scales = _take_scales(tensors, name, [f"{name}_scale_inv", f"{name}_scale"])
            tensors[name] = _Fp8Tensor(name, values, scales, quantization.blocks)
        elif quantization and quantization.format == "MXFP4" and name.endswith("_blocks"):
            plain_name = name.removesuffix("_blocks")
            scales = _take_scales(tensors, name, [f"{plain_name}_scales"])
            tensors[plain_name] = _Mxfp4Tensor(plain_name, tensors.pop(name), scales)
        elif quantization and name.endswith(_ACTIVATION_SCALES):
            del tensors[name]
    return tensors


def _take_scales(tensors: dict[str, LazyTensor], name: str, scale_names: Sequence[str]) -> LazyTensor:
    for scale_name in scale_names:
        if scale_name in tensors:
            return tensors.pop(scale_name)
    raise ModelError(f"{name} is quantised, but its scales are missing: {' or '.join(scale_names)}")


def _multiply(factors: Tensor, values: Tensor) -> Tensor:
    """`factors *= values`. On a CPU, looking FP8 values up, a piece at a time, is faster than converting them."""
    table = torch.arange(256, dtype=torch.uint8).view(values.dtype).float()
    codes = values.view(torch.uint8).flatten()
    for piece, own_codes in zip(factors.view(-1).split(_CACHED_VALUES), codes.split(_CACHED_VALUES), strict=True):
        piece *= table.index_select(0, own_codes.int())
    return factors


def _as_factors(scales: Tensor) -> Tensor:
    """Scales in fp32. A scale of one byte is an exponent, in the format that is called ue8m0 or E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
