"""The decoder's weights: parts fused into few tensors.

A CPU with bf16 arithmetic, or without our own kernels, gets its large matrices packed for oneDNN, which is faster on a
few rows than torch's BLAS. Only the packed form is kept. A tensor that is not packed keeps its address through every
weight sync, so a CUDA graph that reads it sees the new values.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from moe import cpu_kernels
from moe.architecture import NORM_HEAD_EPS, Architecture
from moe.precision import Precision
from moe.weights import Parameter, Part

SMALLEST_PACKED = 1 << 17
"""The fewest values in a packed matrix. With fewer, the call costs more than packing saves."""
_USUAL_ROWS = 32


@dataclass(eq=False)
class _Fused:
    """One tensor of the decoder, and the rows of each part in it."""

    layer: int | None
    name: str
    dtype: torch.dtype
    is_packed: bool
    is_rounded: bool
    rows: dict[Part, slice] = field(default_factory=dict)
    height: int = 0
    values: Tensor | None = None
    awaited: set[Part] = field(default_factory=set)
    """The parts that this weight sync has yet to bring."""


@dataclass
class Weights:
    model: Architecture
    device: torch.device
    dtype: torch.dtype
    precision: Precision
    bf16_matrices: bool = False
    """Round the projections, the embedding and the head to bf16. Where our CPU kernels read them, store them so."""

    def __post_init__(self) -> None:
        self.tensors: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
        """The tensors, by layer and parameter name. A packed expert has its own, such as `experts.linear_fc2 3`."""
        self.head_scale: Tensor | None = None
        self._tensor_of: dict[Part, _Fused] = {}
        self._lay_out()

    def begin_sync(self, parts: Iterable[Part]) -> None:
        """Start a weight sync that will bring these parts. The others keep the values that an earlier sync gave."""
        for fused in self._tensor_of.values():
            fused.awaited.clear()
        for part in parts:
            self._tensor_of[part].awaited.add(part)

    def load(self, part: Part, values: Tensor) -> None:
        """Store one part, which a sync brings only once. A tensor takes effect once its awaited parts have arrived."""
        fused = self._tensor_of[part]
        if fused.is_rounded and fused.dtype != torch.bfloat16:
            values = values.bfloat16()
        if fused.is_packed and len(fused.rows) == 1:
            whole = values.to(self.device, fused.dtype).contiguous()
        else:
            if fused.values is None:
                fused.values = self._room_for(fused, values.shape[1:])
            whole = fused.values
            whole[fused.rows[part]] = values
        fused.awaited.remove(part)
        if not fused.awaited:
            self._publish(fused, whole)
            fused.values = None if fused.is_packed else whole

    def _room_for(self, fused: _Fused, row_shape: torch.Size) -> Tensor:
        """The plain tensor that a sync writes to. A packed one is unpacked, if some of its parts are to stay."""
        if len(fused.awaited) < len(fused.rows):
            return self.tensors[fused.layer][fused.name].to_dense()
        return torch.empty(fused.height, *row_shape, device=self.device, dtype=fused.dtype)

    def _publish(self, fused: _Fused, whole: Tensor) -> None:
        own = self.tensors[fused.layer]
        model = self.model
        own.pop(fused.name, None)  # First, so that its memory is used again.
        own[fused.name] = _packed(whole) if fused.is_packed else whole
        if model.tied_head and fused.name == "embedding":
            own.pop("head", None)
            own["head"] = _packed(whole) if self._packs("head", whole.numel(), whole.shape[1]) else whole
        if model.norm_head and fused.name == ("embedding" if model.tied_head else "head"):
            scale = 1 / (torch.linalg.vector_norm(whole, dim=0, dtype=torch.float32) + NORM_HEAD_EPS)
            self.head_scale = scale if self.head_scale is None else self.head_scale.copy_(scale)

    def _lay_out(self) -> None:
        """Plan one tensor for each parameter. A layer's experts lie one below the other, unless they are packed."""
        planned: dict[Any, _Fused] = {}
        for parameter in self.model.parameters():
            fused = self._plan(parameter)
            fused = planned.setdefault((fused.layer, fused.name), fused)
            for part, shape in parameter.parts.items():
                fused.rows[part] = slice(fused.height, fused.height + shape[0])
                fused.height += shape[0]
                self._tensor_of[part] = fused

    def _plan(self, parameter: Parameter) -> _Fused:
        name = parameter.name
        matrices = [shape for shape in parameter.shapes.values() if len(shape) == 2]
        is_projection = parameter.packable and bool(matrices)
        width = matrices[0][1] if matrices else 0
        size = sum(map(prod, matrices if parameter.expert is None else matrices[:1]))
        is_packed = is_projection and self._packs(name, size, width)
        is_rounded = self.bf16_matrices and (is_projection or name == "embedding")
        dtype = self.dtype
        if name == "router.selection_bias" or (name in ("router", "router.bias") and self.precision.fp32_router):
            dtype = torch.float32
        elif is_rounded and cpu_kernels.can_run(self.device, width):
            dtype = torch.bfloat16
        if is_packed and parameter.expert is not None:
            name += f" {parameter.expert}"
        return _Fused(parameter.layer, name, dtype, is_packed, is_rounded)

    def _packs(self, name: str, size: int, width: int) -> bool:
        """Whether to pack the matrix of this name, number of values and width."""
        if self.device.type != "cpu" or not torch.backends.mkldnn.is_available() or size < SMALLEST_PACKED:
            return False
        if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
            return False
        if self.dtype == torch.float32:
            return not cpu_kernels.can_run(self.device, width)
        rounds_logits = name == "head" and self.precision.fp32_head
        return not rounds_logits and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _packed(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS)
