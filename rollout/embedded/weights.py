"""The decoder's weights: parts fused into few tensors, and on a CPU packed for oneDNN.

A product with a few rows is two to three times faster on a packed matrix. Only the packed form is kept.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.architecture import NORM_HEAD_EPS, Architecture
from moe.precision import Precision
from moe.weights import Part, part_shapes

SMALLEST_PACKED = 1 << 17
"""Values. With fewer, the call costs more than packing saves."""
_USUAL_ROWS = 32
_FUSED_ROLES = {
    **dict.fromkeys("qkv", "qkv"),
    **dict.fromkeys(("q_bias", "k_bias", "v_bias"), "qkv_bias"),
    **{f"{kind}_{matrix}": f"{kind}_gate_up" for kind in ("dense", "shared", "expert") for matrix in ("gate", "up")},
}


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.is_mkldnn:
        return F.linear(rows, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product


@dataclass(eq=False)
class _Fused:
    layer: int | None
    name: str
    rows: dict[Part, slice]
    shape: tuple[int, ...]
    dtype: torch.dtype
    experts: int
    is_packed: bool
    values: Tensor | None = None
    arrived: set[Part] = field(default_factory=set)


class Weights:
    def __init__(self, model: Architecture, device: torch.device, dtype: torch.dtype, precision: Precision) -> None:
        self._model = model
        self._device = device
        self._dtype = dtype
        self._precision = precision
        self.tensors: dict[int | None, dict[str, Tensor]] = {layer: {} for layer in (None, *range(model.layers))}
        """By layer and name. Experts' matrices are stacked, or else numbered as `expert_down 3`."""
        self.head_scale: Tensor | None = None
        self._homes = {part: fused for fused in self._lay_out() for part in fused.rows}

    def load(self, part: Part, values: Tensor) -> None:
        """A tensor takes effect once all its parts have come."""
        fused = self._homes[part]
        if fused.is_packed and len(fused.rows) == 1:
            whole = values.to(self._device, fused.dtype).contiguous()
        else:
            if fused.values is None:
                fused.values = torch.empty(fused.shape, device=self._device, dtype=fused.dtype)
            (whole := fused.values)[fused.rows[part]] = values
        fused.arrived.add(part)
        if len(fused.arrived) == len(fused.rows):
            self._publish(fused, whole)
            fused.values = None if fused.is_packed else whole
            fused.arrived = set()

    def begin(self) -> None:
        """Forgets what a stream that broke off had brought."""
        for fused in self._homes.values():
            fused.arrived.clear()

    def _publish(self, fused: _Fused, whole: Tensor) -> None:
        own = self.tensors[fused.layer]
        model = self._model
        if fused.is_packed:
            own.pop(fused.name, None)  # First, so that its memory is used again.
            own[fused.name] = _packed(whole)
        else:
            own[fused.name] = whole.unflatten(0, (fused.experts, -1)) if fused.experts else whole
        if model.tied_head and fused.name == "embedding":
            own.pop("head", None)
            own["head"] = _packed(whole) if self._packs("head", whole.numel()) else whole
        if model.norm_head and fused.name == ("embedding" if model.tied_head else "head"):
            self.head_scale = 1 / (torch.linalg.vector_norm(whole, dim=0, dtype=torch.float32) + NORM_HEAD_EPS)

    def _lay_out(self) -> list[_Fused]:
        shapes = part_shapes(self._model)
        groups = dict[tuple[int | None, str], list[Part]]()
        for part, shape in shapes.items():
            name = _FUSED_ROLES.get(part.role, part.role)
            is_apart = part.expert is not None and self._packs(name, shape[0] * shape[1])
            groups.setdefault((part.layer, f"{name} {part.expert}" if is_apart else name), []).append(part)
        laid_out = []
        for (layer, name), parts in groups.items():
            ends = list(accumulate((shapes[part][0] for part in parts), initial=0))
            shape = (ends[-1], *shapes[parts[0]][1:])
            is_apart = " " in name
            experts = 0 if is_apart else len({part.expert for part in parts} - {None})
            is_packed = is_apart or (len(shape) == 2 and not experts and self._packs(name, shape[0] * shape[1]))
            is_wide = name == "router_bias" or (name == "router" and self._precision.fp32_router)
            rows = {part: slice(*pair) for part, pair in zip(parts, pairwise(ends), strict=True)}
            laid_out.append(
                _Fused(layer, name, rows, shape, torch.float32 if is_wide else self._dtype, experts, is_packed)
            )
        return laid_out

    def _packs(self, name: str, size: int) -> bool:
        is_narrow = self._dtype != torch.float32
        if self._device.type != "cpu" or not torch.backends.mkldnn.is_available() or size < SMALLEST_PACKED:
            return False
        if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or name in ("embedding", "router"):
            return False
        rounds_logits = is_narrow and name == "head" and self._precision.fp32_head
        return not rounds_logits and (not is_narrow or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))


def _packed(matrix: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS)
    return packed
