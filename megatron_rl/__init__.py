"""Reinforcement learning for Mixture-of-Experts language models on stock Megatron-Core.

These names are the Python API. All modules below this one are internal.
"""

from megatron_rl.api import Run, evaluate, load_config, train, write_report
from megatron_rl.config import Config
from megatron_rl.utils.errors import TrainingError
from moe.errors import InputError

__all__ = ["Config", "InputError", "Run", "TrainingError", "evaluate", "load_config", "train", "write_report"]
