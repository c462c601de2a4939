"""The learning rate schedule. It counts applied updates, so a skipped update does not advance it."""

import math

from megatron_rl.config.trainer import OptimizerConfig


def lr_factor(settings: OptimizerConfig, updates: int, planned_updates: int) -> float:
    """The fraction of the peak learning rate for the next update, after `updates` have been applied."""
    if updates < settings.warmup_updates:
        return (updates + 1) / settings.warmup_updates
    total = settings.decay_updates or planned_updates
    progress = min(1.0, (updates - settings.warmup_updates) / max(1, total - settings.warmup_updates))
    remaining = {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[settings.decay]
    return 1 - (1 - settings.final_share) * (1 - remaining)


def peak_lr(settings: OptimizerConfig, responses: int) -> float:
    """With `optimizer.lr_responses`, the rate grows with the square root of a step's responses, as in BroRL."""
    return settings.lr * math.sqrt(responses / (settings.lr_responses or responses))
