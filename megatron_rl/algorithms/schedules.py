"""The learning rate schedule. It counts applied updates, so a skipped update does not advance it."""

import math

from megatron_rl.config import Config


def lr_factor(config: Config, updates: int, idle_steps: int = 0) -> float:
    """The fraction of the peak learning rate for the next update, after `updates` have been applied.

    `idle_steps` are steps in which this model does not train, as during the critic's warmup.
    """
    settings = config.optimizer
    if updates < settings.warmup_updates:
        return (updates + 1) / settings.warmup_updates
    total = settings.decay_updates or (config.trainer.steps - idle_steps) * config.algorithm.updates_per_rollout
    progress = min(1.0, (updates - settings.warmup_updates) / max(1, total - settings.warmup_updates))
    remaining = {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[settings.decay]
    return 1 - (1 - settings.final_share) * (1 - remaining)


def peak_lr(config: Config) -> float:
    """The peak learning rate.

    With `optimizer.lr_responses`, it grows with the square root of the batch, as in BroRL.
    """
    settings = config.optimizer
    responses = config.rollout.prompts * config.trained_group_size
    return settings.lr * math.sqrt(responses / (settings.lr_responses or responses))
