"""A LoRA adapter: which of a model's matrices get an update of low rank, W + scale * B @ A, and its factors' shapes.

The unit is what PEFT adapts in transformers' model: one tensor, or one expert's slice of it. So the parts of a fused
tensor share one A, and each has its own rows of B. The factors are parts too, which checkpoints store like any other.
"""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe.families import table_in_memory
from moe.folder import ModelFolder
from moe.lora_targets import LoraTarget
from moe.merge_error import MergeMeter
from moe.reader import PartReader
from moe.weights import Part, Shape, StoredTensor

type FactorReader = Callable[[Part], Tensor]
"""Gives the whole of one factor of an adapter."""

_ALL = slice(None)


class Factors(NamedTuple):
    """The update of one part of the model."""

    a: Part
    b: Part
    rank: int
    scale: float

    def update(self, a: Tensor, b: Tensor) -> Tensor:
        """`scale * B @ A` in fp32. Given some rows of B or some columns of A, it is that block of the update."""
        return (b.float() @ a.float()).mul_(self.scale)


def with_update(weight: Tensor, update: Tensor) -> Tensor:
    """The sum, in fp32."""
    # Adding zero would turn -0.0 into 0.0, and the first sync is checked against the bits of the model's files.
    return torch.where(update == 0, weight, weight + update)


@dataclass(frozen=True)
class Adapter:
    tensors: Sequence[StoredTensor]
    """The tensors that it adapts, under their names in transformers' model."""
    settings: dict[str, Any]
    """PEFT's `adapter_config.json`, which has the ranks and the alphas."""
    source: str | None = None
    """The PEFT adapter that training starts from. Without one, B starts at zero and the model is its base."""
    idle_modules: Sequence[str] = ()
    """The source's modules outside the language model, such as a vision tower's, whose B is zero. They are left out."""

    @cached_property
    def factors(self) -> dict[Part, Factors]:
        """For each part of the model that it adapts."""
        found: dict[Part, Factors] = {}
        for stored in self.tensors:
            rank = self._setting(stored, "r", "rank_pattern")
            alpha = self._setting(stored, "lora_alpha", "alpha_pattern")
            scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
            for unit in stored.by_expert:
                a = _factor("a", next(iter(unit.parts)))
                found |= {part: Factors(a, _factor("b", part), rank, scale) for part in unit.parts}
        return found

    @cached_property
    def shapes(self) -> dict[Part, Shape]:
        """Each factor's shape: `[rank, in]` for an A, and `[out, rank]` for a B. They are always in fp32."""
        shapes: dict[Part, Shape] = {}
        for stored in self.tensors:
            for part, (outputs, inputs) in stored.parts.items():
                factors = self.factors[part]
                shapes[factors.a] = (factors.rank, inputs)
                shapes[factors.b] = (outputs, factors.rank)
        return shapes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def targets(self) -> set[LoraTarget]:
        return {target for stored in self.tensors if (target := target_of(stored))}

    def table(self) -> dict[str, StoredTensor]:
        """A weight table of the factors, by which they travel from the ranks."""
        return {str(part): StoredTensor(str(part), {part: shape}) for part, shape in self.shapes.items()}

    def initial_factor(self, seed: int, part: Part) -> Tensor:
        """PEFT's initialisation. Each factor has a generator of its own, so it is the same in every layout."""
        shape = self.shapes[part]
        if part.role.startswith("lora_b_"):
            return torch.zeros(shape)
        generator = np.random.default_rng([seed, zlib.crc32(part.role.encode()), part.layer or 0, part.expert or 0])
        bound = shape[1] ** -0.5
        return torch.from_numpy(generator.uniform(-bound, bound, shape).astype(np.float32))

    def unlike_experts(self, experts: int) -> Iterator[Part]:
        """The parts that one of a layer's experts adapts in another way than the next. Grouped products forbid that."""
        for part, own in self.factors.items():
            if part.expert is not None:
                other = self.factors.get(part._replace(expert=(part.expert + 1) % experts))
                if other is None or (other.a.role, other.rank, other.scale) != (own.a.role, own.rank, own.scale):
                    yield part

    def _setting(self, stored: StoredTensor, key: str, exceptions_key: str) -> Any:
        """A tensor's rank or alpha. As in PEFT, the first pattern that matches the end of its name wins."""
        names = (stored.name, stored.name.removesuffix(".weight"))
        for pattern, value in (self.settings.get(exceptions_key) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                return value
        return self.settings[key]


def _factor(letter: str, part: Part) -> Part:
    return part._replace(role=f"lora_{letter}_{part.role}")


def target_of(stored: StoredTensor) -> LoraTarget | None:
    """Which value of `model.lora.targets` covers a tensor. Only the layers' linear maps have one."""
    part, shape = next(iter(stored.parts.items()))
    if part.layer is None or len(shape) != 2 or stored.arrangement.is_convolution:
        return None
    if part.role in ("router", "shared_output_gate"):
        return "router"
    if part.expert is not None:
        return "experts"
    return "mlp" if part.role.startswith(("dense_", "shared_")) else "attention"


def adaptable_tensors(model: ModelFolder) -> list[StoredTensor]:
    """The tensors that a new adapter can take, as they are once transformers has loaded the model."""
    return [stored for stored in table_in_memory(model.config, model.architecture).values() if target_of(stored)]


class MergedReader(PartReader):
    """A base model with an adapter merged into it, in fp32."""

    def __init__(
        self, model: ModelFolder, base: PartReader, adapter: Adapter, read_factor: FactorReader, dtype: torch.dtype
    ) -> None:
        """`dtype` is the type in which the adapter met the base, which is rounded to it first."""
        super().__init__(model)
        self._base = base
        self._adapter = adapter
        self._read_factor = read_factor
        self._dtypes = {part: stored.dtype(dtype) for stored in model.table.values() for part in stored.parts}

    def read(self, part: Part, rows: slice = _ALL, columns: slice = _ALL, meter: MergeMeter | None = None) -> Tensor:
        """If the adapter changes this part, `meter` counts it."""
        weight = self._base.read(part, rows, columns).to(self._dtypes[part])
        factors = self._adapter.factors.get(part)
        if factors is None:
            return weight.float()
        update = factors.update(self._read_factor(factors.a)[:, columns], self._read_factor(factors.b)[rows])
        merged = with_update(weight, update)
        if meter:
            meter.add(weight, merged, merged - weight)
        return merged
