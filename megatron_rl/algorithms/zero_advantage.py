"""Spares the passes over responses whose advantage is zero, such as those of a group whose rewards tie."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_rl.batching.examples import Example, Passes
from megatron_rl.config import Config


def has_other_gradients(config: Config) -> bool:
    """Whether a response can have a gradient even though its advantage is zero."""
    algorithm = config.algorithm
    return bool(
        config.method.objective not in ("ppo", "gspo", "cispo")
        or config.method.advantage == "gae"  # The critic trains on the policy's packs.
        or algorithm.entropy_coef
        or algorithm.sft_coef
        or algorithm.needs_reference_in_loss
        or config.teacher
        or config.router.balance_coef
        or config.router.z_coef
    )


def with_fewest_passes(examples: Sequence[Example], config: Config) -> list[Example]:
    """Gives each example of a mini-batch the passes that it needs. Loss weights stay, so the gradient does too."""
    if has_other_gradients(config):
        return list(examples)
    # The expert bias follows the load of all tokens.
    share = 1.0 if config.router.bias_update_rate else config.trainer.metrics_share
    has_gradient = [_has_advantage(example) for example in examples]
    with_gradient = sum(example.length for example, has in zip(examples, has_gradient, strict=True) if has)
    missing = share * sum(example.length for example in examples) - with_gradient
    marked = []
    for example, has in zip(examples, has_gradient, strict=True):
        if has:
            marked.append(example)
        else:
            marked.append(replace(example, passes=Passes.FORWARD if missing > 0 else Passes.NONE))
            missing -= example.length
    return marked


def _has_advantage(example: Example) -> bool:
    advantage = example.advantage
    return bool(advantage[: example.length].any() if isinstance(advantage, np.ndarray) else advantage)
