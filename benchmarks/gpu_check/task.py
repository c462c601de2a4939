"""The task that the checks train on: a small random MoE learns to write letters in the case that its prompt names."""

import json
from pathlib import Path
from typing import Any

import torch

import megatron_rl
from megatron_rl import Config, Run
from megatron_rl.config.text import parse_overrides
from megatron_rl.runtime.hardware import Hardware, local_device
from moe.scratch import write_random_model

from . import reward
from .context import Context

# GPU kernels want heads of 64 values, and widths that are multiples of 128.
SMALL_MOE = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
PROMPTS_PER_STEP = 4


class Task:
    def __init__(self, context: Context, name: str = "model", shape: dict[str, Any] = SMALL_MOE) -> None:
        """Write the model and the prompts into the check's folder. `shape` holds fields of the model's config."""
        self._context = context
        self.model = context.folder / name
        prompts = context.folder / "prompts.jsonl"
        prompts.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in list(reward.ALPHABETS) * 16))
        settings = {
            "model": {"path": str(self.model)},
            "data": {"train": str(prompts), "chat_template": False},
            "rollout": {"prompts": PROMPTS_PER_STEP, "group_size": 16, "max_new_tokens": 6},
            "reward": {"name": f"{Path(reward.__file__).absolute()}:share_in_case", "workers": 1, "max_failures": 0},
            "router": {"replay": "rollout"},
            "optimizer": {"lr": 3e-3},
            "trainer": {"threads": 1},
        }
        self._base = megatron_rl.load_config(settings, parse_overrides(context.overrides))
        self.hardware = Hardware.of(local_device())
        self.dtype = self.hardware.dtype(self._base.model.dtype)
        write_random_model(self.model, self.dtype, **shape)

    @property
    def in_bf16(self) -> bool:
        return self.dtype == torch.bfloat16

    def config(self, name: str, changes: dict[str, Any] | None = None) -> Config:
        """The config of a run whose folder has this name."""
        folder = self._context.folder / name
        return megatron_rl.load_config(self._base, {"trainer.output_dir": str(folder)} | (changes or {}))

    def train(self, name: str, changes: dict[str, Any]) -> Run:
        return megatron_rl.train(self.config(name, changes))
