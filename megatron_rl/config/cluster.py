"""The sections about where a run goes: `launcher`, `cluster` and `slurm`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megatron_rl.config.fields import (
    Count,
    Location,
    Natural,
    Positive,
    Section,
    as_list,
    changed,
)

# Slurm's directives have no way to quote a line break or a backslash.
Directive = Annotated[str, Field(pattern=r"^[^\x00-\x1f\\]*$")]


class LauncherConfig(Section):
    """See docs/clusters.md."""

    name: Literal["auto", "torchrun", "ray"] = "auto"
    """`auto` is torchrun if that started the process, else one rank in process."""
    workers: Count = 1
    """Trainer ranks under Ray. At 1, `submit` takes the number from `cluster`."""
    address: str | None = None
    """A running Ray cluster. With neither this nor `RAY_ADDRESS`, a local one starts."""
    max_restarts: Natural = 3
    """Under Ray, restarts after a rank is lost."""

    @model_validator(mode="after")
    def _keys_are_rays(self) -> Self:
        if self.name != "ray" and (keys := changed(self, ["address", "max_restarts"])):
            raise ValueError(f"launcher.{keys[0]} has no effect without launcher.name=ray")
        return self


class ClusterConfig(Section):
    """Only `submit` and `plan` read these."""

    nodes: Count = 1
    """Of the job."""
    gpus_per_node: Natural = 8
    """With 0, one CPU rank runs on each node."""
    gpu: str | None = None
    """The kind of GPU, such as `H100` or `B200`. When it is set, `submit` refuses a run that does not fit them."""
    host_gib: Positive | None = None
    """A node's host memory. When it is set, a run that needs more does not fit."""


class SlurmConfig(Section):
    """Only `submit` reads these. See docs/clusters.md#slurm."""

    partition: Directive | None = None
    """As in sbatch."""
    account: Directive | None = None
    """As in sbatch."""
    time: Annotated[str, Field(pattern=r"^((\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE)$")] | None = None
    """As in sbatch."""
    save_seconds: Annotated[Count, Field(le=65535)] = 600
    """Save and requeue this long before the time limit, but not before half of `slurm.time`."""
    cpus_per_node: Count | None = None
    """Take part of each node, not all of it. Give memory in `slurm.options`."""
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Directive | None] = {}
    """More sbatch options, such as `{qos: high, mem: 200G, contiguous: true}`."""
    image: str | None = None
    """A container image."""
    mounts: Annotated[list[Location], BeforeValidator(as_list)] = []
    """More folders for the container."""
    python: str | None = None
    """The job's interpreter. Unset, it is this one, or `python3` in a container."""
