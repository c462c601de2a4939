"""Where each slice of each part lies in Megatron's parameters. Loading and the weight stream both follow this map."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from moe.architecture import Architecture
from moe.weights import Parameter, Part

VALUE_HEAD = Part("value_head")
"""The critic's output layer. It starts at zero."""
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": "embedding",
    "output_layer.weight": "head",
    "decoder.final_layernorm.weight": "final_norm",
}
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(?:self_attention\.|mlp\.)?(.+?)(?:\.weight\d*|(?<=\.bias)\d+)?")
# Megatron has a module for each expert, and Transformer Engine numbers the weights of one grouped GEMM.
_EXPERT_NUMBER = re.compile(r"(?<=local_experts\.)\d+|(?<=weight)\d+$|(?<=bias)\d+$")


class Split(NamedTuple):
    """This rank's place along one parallel dimension."""

    rank: int = 0
    size: int = 1

    def shard(self, length: int) -> slice:
        """This rank's part of `range(length)`. The last ranks' may be short."""
        each = -(-length // self.size)
        return slice(min(self.rank * each, length), min((self.rank + 1) * each, length))


class Piece(NamedTuple):
    """`part[rows, columns]`. A rank's parameter is its pieces one below the other, then any vocabulary padding."""

    part: Part
    rows: slice
    columns: slice | None = None
    replicated: bool = False
    """Whether all tensor ranks hold this same piece."""


class RankMap:
    """Finds the pieces in each of one rank's parameters, under either backend's names."""

    def __init__(self, model: Architecture, tensor: Split, expert: Split, expert_tensor: Split) -> None:
        self._model = model
        self._tensor = tensor
        self._expert_tensor = expert_tensor
        self._first_expert = expert.shard(model.experts.count).start if model.experts else 0
        self._parameters = {(each.name, each.layer, each.expert): each for each in model.parameters()}

    def pieces(self, name: str, first_layer: int = 0) -> list[Piece]:
        """The contents of a Megatron parameter, whose name counts layers from its stage's `first_layer`."""
        if name == "output_layer.value":
            return [Piece(VALUE_HEAD, slice(0, 1), replicated=True)]
        parameter = self._find(name, first_layer)
        if parameter.groups:
            return list(self._interleaved(parameter))
        split = self._tensor if parameter.expert is None else self._expert_tensor
        if parameter.split == "rows":
            return [Piece(part, split.shard(shape[0])) for part, shape in parameter.parts.items()]
        [(part, shape)] = parameter.parts.items()
        columns = split.shard(shape[1]) if parameter.split else None
        return [Piece(part, slice(0, shape[0]), columns, replicated=not parameter.split and parameter.expert is None)]

    def _find(self, name: str, first_layer: int) -> Parameter:
        in_layer = _IN_LAYER.fullmatch(name)
        if not in_layer:
            name = _OUTSIDE_LAYERS[name]
            return self._parameters["embedding" if name == "head" and self._model.tied_head else name, None, None]
        layer = first_layer + int(in_layer[1])
        number = _EXPERT_NUMBER.search(name)
        name = re.sub(r"local_experts\.\d+\.", "", in_layer[2])
        if name.endswith(".layer_norm_weight"):  # Transformer Engine fuses a norm into the linear layer after it.
            norms = self._model.layer_specs[layer].attention.fused_norms | {"linear_fc1": "pre_mlp_layernorm"}
            name = norms[name.partition(".")[0]]
        return self._parameters[name, layer, self._first_expert + int(number[0]) if number else None]

    def _interleaved(self, parameter: Parameter) -> Iterator[Piece]:
        """Megatron orders the rows by group, such as one key-value head and its queries, then cuts them evenly."""
        mine = self._tensor.shard(sum(shape[0] for shape in parameter.shapes.values()))
        row = 0
        for group in range(parameter.groups):
            for part, shape in parameter.parts.items():
                height = shape[0] // parameter.groups
                start = max(mine.start - row, 0)
                stop = min(mine.stop - row, height)
                if start < stop:
                    yield Piece(part, slice(group * height + start, group * height + stop))
                row += height
