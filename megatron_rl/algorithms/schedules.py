"""The learning rate. Schedules count applied updates."""

import math

from megatron_rl.config import Config


def rate_share(config: Config, updates: int, idle_steps: int = 0) -> float:
    """Of the full rate, for the update after this many."""
    settings = config.optimizer
    if updates < settings.warmup_updates:
        return (updates + 1) / settings.warmup_updates
    total = settings.decay_updates or (config.trainer.steps - idle_steps) * config.algorithm.updates_per_rollout
    progress = min(1.0, (updates - settings.warmup_updates) / max(1, total - settings.warmup_updates))
    left = {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[settings.decay]
    return 1 - (1 - settings.final_share) * (1 - left)


def full_rate(config: Config) -> float:
    """BroRL's rule: the rate grows with the square root of a step's responses."""
    settings = config.optimizer
    responses = config.rollout.prompts * config.trained_group_size
    return settings.lr * math.sqrt(responses / (settings.lr_responses or responses))
