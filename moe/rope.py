"""Rotary position embeddings, in the half-split form that Hugging Face checkpoints use."""

import math
from typing import Literal, Self

import torch
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from torch import Tensor


class Rope(BaseModel):
    """A config's `rope_parameters`, under the same names, plus the number of rotated dimensions."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dims: PositiveInt = Field(multiple_of=2)
    rope_theta: PositiveFloat
    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0
    truncate: bool = True

    @model_validator(mode="after")
    def _scaling_is_sound(self) -> Self:
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"RoPE scaling '{self.rope_type}' needs a factor")
        if self.rope_type == "llama3" and self.high_freq_factor < self.low_freq_factor:
            raise ValueError("RoPE's high_freq_factor is below its low_freq_factor")
        return self

    def frequencies(self) -> Tensor:
        """The angle by which each pair of dimensions turns from one position to the next."""
        plain = 1.0 / self.rope_theta ** (torch.arange(0, self.dims, 2).float() / self.dims)
        if self.rope_type == "default" or self.factor is None:
            return plain
        return torch.lerp(plain, plain / self.factor, self._stretch_fraction(plain).clamp(0, 1))

    def amplitude(self) -> float:
        """YaRN's factor on the sines and cosines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)
        return self._magnitude(1.0)

    def score_factor(self) -> float:
        """DeepSeek's factor on whole attention scores, which makes up for the dimensions that are not rotated."""
        return 1.0 if self.rope_type == "default" else self._magnitude(self.mscale_all_dim) ** 2

    def _magnitude(self, strength: float) -> float:
        return 1.0 + 0.1 * strength * math.log(max(self.factor or 1.0, 1.0))

    def _stretch_fraction(self, plain: Tensor) -> Tensor:
        """How far each frequency moves from its trained value (0) to the fully stretched one (1)."""
        turns_per_unit = self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            return (self.high_freq_factor - plain * turns_per_unit) / (self.high_freq_factor - self.low_freq_factor)
        if self.rope_type == "yarn":
            fast, slow = (
                self.dims / 2 * math.log(turns_per_unit / turns, self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            start = max(math.floor(fast) if self.truncate else fast, 0)
            stop = min(math.ceil(slow) if self.truncate else slow, self.dims - 1)
            return (torch.arange(len(plain)) - start) / (stop - start or 1e-3)
        return torch.ones_like(plain)


class Rotation:
    """The rotation of one list of positions, computed once and applied in every layer."""

    def __init__(self, rope: Rope, positions: Tensor, dtype: torch.dtype, frequencies: Tensor | None = None) -> None:
        """A caller that keeps the RoPE's `frequencies` on the device saves a copy from the host."""
        if frequencies is None:
            frequencies = rope.frequencies().to(positions.device)
        angles = positions[:, None, None].float() * frequencies
        cos = angles.cos() * rope.amplitude()
        sin = angles.sin() * rope.amplitude()
        self._cos = torch.cat([cos, cos], -1).to(dtype)
        self._sin = torch.cat([-sin, sin], -1).to(dtype)

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotate `[tokens, heads, head_dim]`."""
        dims = self._cos.shape[-1]
        if dims < heads.shape[-1]:
            rotated, unchanged = heads.split([dims, heads.shape[-1] - dims], -1)
            return torch.cat([self(rotated), unchanged], -1)
        first, second = heads.chunk(2, -1)
        return torch.addcmul(heads * self._cos, torch.cat([second, first], -1), self._sin)
