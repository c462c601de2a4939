"""The sections about where a run goes: `launcher`, `cluster` and `slurm`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megatron_rl.config.fields import (
    Count,
    Location,
    Natural,
    OneOrList,
    Positive,
    Section,
    require_defaults,
)

# Slurm's directives have no way to quote a line break or a backslash.
Directive = Annotated[str, Field(pattern=r"^[^\x00-\x1f\\]*$")]


class LauncherConfig(Section):
    """How the trainer's ranks are started. See docs/clusters.md."""

    name: Literal["auto", "torchrun", "ray"] = "auto"
    """What starts the ranks. `auto` uses torchrun if torchrun started this process, and otherwise runs one rank in this
    process."""
    workers: Count = 1
    """The number of trainer ranks under Ray. If it is 1, `submit` takes the number from the `cluster` section."""
    address: str | None = None
    """The address of a running Ray cluster. With neither this key nor `RAY_ADDRESS`, a local cluster is started."""
    max_restarts: Natural = 3
    """How many times a run under Ray restarts its ranks after losing one."""

    @model_validator(mode="after")
    def _ray_keys_need_ray(self) -> Self:
        if self.name != "ray":
            require_defaults(self, "launcher", ["address", "max_restarts"], "without launcher.name=ray")
        return self


class ClusterConfig(Section):
    """The machines that a job asks for. Only `submit` and `plan` read these keys. See docs/planning.md."""

    nodes: Count = 1
    """The number of nodes in the job."""
    gpus_per_node: Natural = 8
    """The number of GPUs on each node. With 0, each node runs one CPU rank."""
    gpu: str | None = None
    """The kind of GPU, such as `H100` or `B200`. When it is set, `submit` refuses a run that does not fit on such
    GPUs. For a kind that it does not know, it warns and skips the checks that depend on the kind."""
    host_gib: Positive | None = None
    """The host memory of a node, in GiB. When it is set, `plan` and `submit` refuse a run that needs more."""


class SlurmConfig(Section):
    """The Slurm job that `submit` queues. See docs/clusters.md#slurm."""

    partition: Directive | None = None
    """The Slurm partition to submit to, as in `sbatch --partition`."""
    account: Directive | None = None
    """The Slurm account to charge, as in `sbatch --account`."""
    time: Annotated[str, Field(pattern=r"^((\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE)$")] | None = None
    """The job's time limit, as in `sbatch --time`."""
    save_seconds: Annotated[Count, Field(le=65535)] = 600
    """How many seconds before its time limit the job saves and requeues itself. At most half of `slurm.time` is
    used."""
    cpus_per_node: Count | None = None
    """Ask for this many CPUs of each node instead of whole nodes. Then ask for memory in `slurm.options`."""
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Directive | None] = {}
    """More options for sbatch, such as `{qos: high, mem: 200G, contiguous: true}`."""
    image: str | None = None
    """A container image to run the job in. A `.sif` file runs through Apptainer, and any other image through Pyxis."""
    mounts: OneOrList[Location] = []
    """More folders to mount in the container of `slurm.image`."""
    python: str | None = None
    """The Python interpreter that the job runs. Unset, it is the one that submits, or `python3` in a container."""
