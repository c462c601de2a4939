"""The groups of a model's matrices that LoRA can adapt. The config names them too, so this module imports no torch."""

from typing import Literal

LoraTarget = Literal["attention", "mlp", "experts", "router"]
