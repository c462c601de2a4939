"""The config sections for tracking a run: `report`, `tensorboard` and `wandb`."""

import os

from pydantic import TypeAdapter, ValidationError

from megatron_rl.config.fields import Count, Natural, Section
from megatron_rl.utils.errors import ConfigError


class ReportConfig(Section):
    """The sample responses that a run keeps for its HTML report and for TensorBoard. See docs/runs.md#the-report."""

    groups: Natural = 4
    """How many groups of responses to keep from a step. 0 keeps none."""
    responses: Count = 8
    """How many responses to keep from each group, spread evenly from its best reward to its worst."""
    every: Count = 10
    """Keep sample responses every this many steps, and also at the first step and the last."""


class TensorBoardConfig(Section):
    """Logging to TensorBoard. See docs/runs.md#tensorboard."""

    enabled: bool = False
    """Write TensorBoard event files to `tensorboard/` in the run folder."""


class WandbConfig(Section):
    """Logging to Weights & Biases (W&B). See docs/runs.md#weights--biases."""

    enabled: bool = False
    """Log to W&B. The environment variable `USE_WANDB` overrides this key."""
    project: str = "megatron-rl"
    """The W&B project to log to."""
    entity: str | None = None
    """The W&B team or user that owns the project. If unset, your default entity."""
    name: str | None = None
    """The run's name in W&B. If unset, the name of the run folder."""
    offline: bool = False
    """Write W&B's logs to the run folder without connecting. `wandb sync` can upload them later."""
    samples: Natural = 8
    """How many of a step's responses to log in W&B's table of samples. 0 logs none."""
    samples_every: Count = 10
    """Log W&B's table of samples every this many steps, and also at the first step."""

    @property
    def is_on(self) -> bool:
        """Whether to log to W&B: `USE_WANDB` decides if it is set, and `enabled` otherwise."""
        override = os.environ.get("USE_WANDB", "").strip()
        try:
            return TypeAdapter(bool).validate_python(override or self.enabled)
        except ValidationError:
            raise ConfigError(f"USE_WANDB is '{override}': it should be true or false") from None
