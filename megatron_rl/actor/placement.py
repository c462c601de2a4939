"""Where each slice of each part lies in Megatron's parameters. Loading and the weight stream both follow this map."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from moe.architecture import Architecture
from moe.weights import Part, Shape

_MODEL_ROLES = {
    "embedding.word_embeddings.weight": "embedding",
    "output_layer.weight": "head",
    "output_layer.value": "value_head",
    "decoder.final_layernorm.weight": "final_norm",
}
# Transformer Engine fuses each norm into the linear layer after it, and numbers the experts of a grouped GEMM.
_LAYER_ROLES = {
    "input_layernorm.weight": ("attention_norm",),
    "self_attention.linear_qkv.layer_norm_weight": ("attention_norm",),
    "self_attention.linear_qkv.weight": ("q", "k", "v"),
    "self_attention.linear_qkv.bias": ("q_bias", "k_bias", "v_bias"),
    "self_attention.q_layernorm.weight": ("q_norm",),
    "self_attention.k_layernorm.weight": ("k_norm",),
    "self_attention.linear_proj.weight": ("o",),
    "pre_mlp_layernorm.weight": ("mlp_norm",),
    "mlp.linear_fc1.layer_norm_weight": ("mlp_norm",),
    "mlp.linear_fc1.weight": ("dense_gate", "dense_up"),
    "mlp.linear_fc2.weight": ("dense_down",),
    "mlp.router.weight": ("router",),
    "mlp.router.selection_bias": ("router_bias",),
    "mlp.shared_experts.linear_fc1.weight": ("shared_gate", "shared_up"),
    "mlp.shared_experts.linear_fc2.weight": ("shared_down",),
    "mlp.experts.local_experts.#.linear_fc1.weight": ("expert_gate", "expert_up"),
    "mlp.experts.local_experts.#.linear_fc2.weight": ("expert_down",),
    "mlp.experts.linear_fc1.weight#": ("expert_gate", "expert_up"),
    "mlp.experts.linear_fc2.weight#": ("expert_down",),
}
_LAYER_NAME = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_EXPERT_NUMBER = re.compile(r"(?<=local_experts\.)\d+|(?<=weight)\d+$")


class Split(NamedTuple):
    """This rank's place along one parallel dimension."""

    rank: int = 0
    size: int = 1

    def share(self, length: int) -> slice:
        each = -(-length // self.size)
        return slice(min(self.rank * each, length), min((self.rank + 1) * each, length))


@dataclass(frozen=True)
class Piece:
    """`part[rows, columns]`. A parameter is its pieces one below the other, then any vocabulary padding."""

    part: Part
    rows: slice
    columns: slice | None = None
    replicated: bool = False
    """Whether all tensor ranks hold this same piece."""


@dataclass(frozen=True, kw_only=True)
class StageMap:
    model: Architecture
    shapes: Mapping[Part, Shape]
    first_layer: int = 0
    tensor: Split = Split()  # noqa: RUF009 - immutable
    expert: Split = Split()  # noqa: RUF009
    expert_tensor: Split = Split()  # noqa: RUF009

    def pieces(self, name: str) -> list[Piece]:
        """The contents of the Megatron parameter with this stage-local name."""
        parts = self._parts(name)
        role = parts[0].role
        split = self.tensor if parts[0].expert is None else self.expert_tensor
        height = self.shapes[parts[0]][0]
        if role in ("q", "q_bias"):
            return list(self._interleaved(parts))
        if role == "o" or role.endswith("_down"):
            return [Piece(parts[0], slice(0, height), split.share(self.shapes[parts[0]][1]))]
        if role in ("embedding", "head") or role.endswith("_gate"):
            return [Piece(part, split.share(height)) for part in parts]
        return [Piece(parts[0], slice(0, height), replicated=True)]

    def _parts(self, name: str) -> list[Part]:
        if role := _MODEL_ROLES.get(name):
            return [Part("embedding" if role == "head" and self.model.tied_head else role)]
        in_layer = _LAYER_NAME.fullmatch(name)
        roles = _LAYER_ROLES.get(_EXPERT_NUMBER.sub("#", in_layer[2])) if in_layer else None
        if not in_layer or not roles:
            raise KeyError(f"Megatron's parameter {name} is not in the weight table")
        expert = None
        if self.model.experts and (number := _EXPERT_NUMBER.search(name)):
            expert = self.expert.share(self.model.experts.count).start + int(number[0])
        return [Part(role, self.first_layer + int(in_layer[1]), expert) for role in roles]

    def _interleaved(self, parts: list[Part]) -> Iterator[Piece]:
        """Megatron orders rows by key-value head (its queries, its key, its value), then cuts them evenly."""
        mine = self.tensor.share(sum(self.shapes[part][0] for part in parts))
        row = 0
        for head in range(self.model.kv_heads):
            for part in parts:
                height = self.shapes[part][0] // self.model.kv_heads
                start = max(mine.start - row, 0)
                stop = min(mine.stop - row, height)
                if start < stop:
                    yield Piece(part, slice(head * height + start, head * height + stop))
                row += height
