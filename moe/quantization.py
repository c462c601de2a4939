"""The kinds of quantised checkpoint that can be read, as a config's `quantization_config` declares them."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from moe.errors import ModelError

type Block = tuple[int | None, int | None]
"""How many rows and columns of a matrix share one scale. None stands for all of them."""

_WHOLE_MATRIX: Block = (None, None)
_WAY_ROUND = (
    "Only FP8 and MXFP4 weights can be read. "
    "Use the model's unquantised release, or convert it to bf16 with the library that quantised it"
)


@dataclass(frozen=True)
class Quantization:
    format: Literal["FP8", "MXFP4"]
    blocks: tuple[Block, ...] = ()
    """The blocks that an FP8 tensor may have. The shape of its scales tells which."""


class _Fp8(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def blocks(self) -> tuple[Block, ...]:
        # Without the field, transformers assumes blocks of 128, and vLLM one scale for each matrix.
        return (self.weight_block_size,) if self.weight_block_size else ((128, 128), _WHOLE_MATRIX)


class _CompressedWeights(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "block"]
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    def block(self) -> Block:
        return (1, None) if self.strategy == "channel" else self.block_structure or _WHOLE_MATRIX


class _CompressedGroup(BaseModel):
    weights: _CompressedWeights


class _CompressedTensors(BaseModel):
    config_groups: dict[str, _CompressedGroup] = Field(min_length=1)
    transform_config: dict[str, Any] | None = Field(default=None, max_length=0)  # It would rotate the weights.

    def blocks(self) -> tuple[Block, ...]:
        return tuple(group.weights.block() for group in self.config_groups.values())


def read_quantization(section: Any) -> Quantization | None:
    """What a `quantization_config` declares. Its list of unquantised modules is not needed: the tensors show that."""
    if not section:
        return None
    method = section.get("quant_method") if isinstance(section, dict) else None
    if method == "mxfp4":
        return Quantization("MXFP4")
    if method not in ("fp8", "compressed-tensors"):
        stated = f"quant_method {method!r}" if method else "no quant_method"
        raise ModelError(f"its quantization_config has {stated}. {_WAY_ROUND}")
    try:
        fields = _Fp8.model_validate(section) if method == "fp8" else _CompressedTensors.model_validate(section)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        stated = f"no {field}" if problem["type"] == "missing" else f"{field} = {problem['input']!r}"
        raise ModelError(f"its {method} quantization_config has {stated}. {_WAY_ROUND}") from None
    return Quantization("FP8", fields.blocks())
