"""The sections about what a run shows: `report`, `tensorboard` and `wandb`."""

import os

from pydantic import TypeAdapter, ValidationError

from megatron_rl.config.fields import (
    Count,
    Natural,
    Section,
)
from megatron_rl.utils.errors import ConfigError


class ReportConfig(Section):
    """The sample responses that a run keeps for its report and TensorBoard. See docs/runs.md#the-report."""

    groups: Natural = 2
    """Groups to keep of a step. 0 keeps none."""
    responses: Count = 8
    """Of each group, evenly spread over its ranking by reward."""
    every: Count = 10
    """Steps between them. The first and the last step have them too."""


class TensorBoardConfig(Section):
    """See docs/runs.md#tensorboard."""

    enabled: bool = False
    """Write event files to `tensorboard/` in the run folder."""


class WandbConfig(Section):
    """Weights & Biases. See docs/runs.md#weights--biases."""

    enabled: bool = False
    """`USE_WANDB` overrides it."""
    project: str = "megatron-rl"
    """To log to."""
    entity: str | None = None
    """Unset, your own."""
    name: str | None = None
    """Unset, the run folder's name."""
    offline: bool = False
    """Log into the run folder, for `wandb sync` to upload."""
    samples: Natural = 8
    """Rows in the table of responses."""
    samples_every: Count = 10
    """Steps between those tables."""

    @property
    def is_on(self) -> bool:
        word = os.environ.get("USE_WANDB", "").strip()
        try:
            return TypeAdapter(bool).validate_python(word or self.enabled)
        except ValidationError:
            raise ConfigError(f"USE_WANDB is '{word}': it should be true or false") from None
