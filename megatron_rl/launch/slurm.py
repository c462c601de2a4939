"""Builds the sbatch script for a config."""

import re
import shlex
import sys
from pathlib import Path

from megatron_rl.config import Config
from megatron_rl.config.cluster import SlurmConfig
from megatron_rl.config.loading import dump_yaml
from megatron_rl.config.stages import stage_configs
from megatron_rl.runtime.layout import trainer_ranks
from megatron_rl.utils.errors import ConfigError
from moe.opening import is_checkpoint

# sbatch options that slurm.options may not set, since the script depends on them, and what to use instead.
_RESERVED_OPTIONS = {
    "account": "slurm.account",
    "cpus-per-task": "slurm.cpus_per_node",
    "nodes": "cluster.nodes",
    "ntasks": "cluster.nodes",
    "ntasks-per-node": "cluster.nodes",
    "partition": "slurm.partition",
    "time": "slurm.time",
    "wrap": "a script of your own",
}
_SCRIPT = """#!/bin/bash
{directives}
set -euo pipefail

export HF_HUB_OFFLINE=1 HF_HUB_CACHE={model_cache} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((19000 + SLURM_JOB_ID % 1000))
{launcher_variables}

run={run_folder}
config=$run/slurm/$SLURM_JOB_ID.yaml
mkdir -p "$run/slurm"
cat >"$config" <<'EOF'
{settings}EOF

{command} "$config" &

# Pass on Slurm's warning of the time limit, and wait for the run to save. A run that saved nothing is not requeued.
trap 'warned=1; kill -USR1 $! || true' USR1
# srun kills its tasks on SIGTERM, so that too goes on as SIGUSR1. The run then saves, and is not requeued.
trap 'cancelled=1; kill -USR1 $! || true' TERM
while kill -0 $! 2>/dev/null; do wait $! || true; done
wait $! || status=$?
[[ ${{cancelled-}} ]] && exit "${{status-0}}"
if [[ ${{warned-}} && ${{status-}} && $(find "$run/{checkpoints}" -path '*/step_*/state.zip' -newer "$config") ]]; then
    {requeue}
fi
exit "${{status-0}}"
"""
_RAY_TOKEN = """RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN"""
# By default torchrun dies of SIGUSR1, and kills ranks that are still saving 30 s after any other signal.
_TORCHRUN_SIGNALS = "export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 TORCH_ELASTIC_SHUTDOWN_TIMEOUT="
_WITH_NODE_RANK = ("bash", "-c", 'PET_NODE_RANK=$SLURM_NODEID exec "$@"', "-")


def job_folder(config: Config) -> Path:
    return config.trainer.output_dir / "slurm"


def job_script(config: Config, model_cache: Path, doctor: bool = False) -> str:
    """Builds the script. It holds the job's settings, so that editing a file cannot change a job in the queue."""
    if config.launcher.address:
        raise ConfigError("launcher.address names a running Ray cluster, but a Slurm job starts its own")
    slurm = config.slurm
    ranks = trainer_ranks(config)
    uses_ray = config.launcher.name == "ray"
    return _SCRIPT.format(
        directives="\n".join(f"#SBATCH {directive}" for directive in _directives(config)),
        model_cache=_quote(model_cache),
        launcher_variables=_RAY_TOKEN if uses_ray else f"{_TORCHRUN_SIGNALS}{slurm.save_seconds}",
        run_folder=_quote(config.trainer.output_dir),
        settings=_settings(config.with_values("launcher", workers=ranks)),
        command=_command(config, ranks, model_cache, doctor),
        checkpoints="stages" if config.stages else "checkpoints",
        requeue='scontrol requeue "$SLURM_JOB_ID"' if _requeues(slurm) else "echo 'Saved. Submit it again to resume.'",
    )


def _settings(config: Config) -> str:
    """The keys that differ from their defaults, as YAML. It indents all text, so no value can end the here-document."""
    tree = config.model_dump(mode="json", exclude_defaults=True)
    return dump_yaml(tree, default_flow_style=None, width=100)


def _command(config: Config, ranks: int, model_cache: Path, doctor: bool) -> str:
    """The command that starts one task on each node, without the config's path."""
    slurm = config.slurm
    python = slurm.python or ("python3" if slurm.image else sys.executable)
    srun = ["srun", "--kill-on-bad-exit=1"]
    if slurm.cpus_per_node:
        srun.append(f"--cpus-per-task={slurm.cpus_per_node}")
    srun += _container_arguments(config, model_cache)
    if config.launcher.name == "ray":
        flags = ["--doctor"] if doctor else []
        return shlex.join([*srun, python, "-m", "megatron_rl.launch.slurm_ray", *flags])
    nodes = config.cluster.nodes
    lines = [
        shlex.join([*srun, *_WITH_NODE_RANK, python, "-m", "torch.distributed.run"]),
        f'--nnodes={nodes} --nproc-per-node={ranks // nodes} --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT"',
        "-m megatron_rl doctor" if doctor else "-m megatron_rl train",
    ]
    return " \\\n    ".join(lines)


def _quote(value: object) -> str:
    return shlex.quote(str(value))


def _warning_seconds(slurm: SlurmConfig) -> int:
    """How long before its time limit a job is told to save. A short job keeps half its time for training."""
    # Slurm takes MINUTES[:SECONDS], HOURS:MINUTES:SECONDS and DAYS-HOURS[:MINUTES[:SECONDS]].
    limit = re.fullmatch(r"(?:(\d+)-)?([\d:]+)", slurm.time or "")
    if not limit:
        return slurm.save_seconds
    days = limit[1]
    fields = limit[2].split(":")
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(int(field) * unit for field, unit in zip(fields, units, strict=False))
    return min(slurm.save_seconds, seconds // 2) or slurm.save_seconds


def _user_options(slurm: SlurmConfig) -> dict[str, object]:
    """`slurm.options` by sbatch's names. The words true and false become bools."""
    switches = {"true": True, "false": False}
    return {name.replace("_", "-"): switches.get(str(value), value) for name, value in slurm.options.items()}


def _requeues(slurm: SlurmConfig) -> bool:
    options = _user_options(slurm)
    return options.get("requeue") is not False and options.get("no-requeue") is not True


def _directives(config: Config) -> list[str]:
    """The options of the script's #SBATCH lines."""
    slurm = config.slurm
    folder = str(job_folder(config))
    if "\\" in folder or not folder.isprintable():
        raise ConfigError("trainer.output_dir holds a backslash or a control character, which Slurm cannot take")
    options = _user_options(slurm)
    if name := min(options.keys() & _RESERVED_OPTIONS, default=None):
        raise ConfigError(f"slurm.options.{name} cannot be passed through. Use {_RESERVED_OPTIONS[name]}")
    whole_nodes = not slurm.cpus_per_node
    # Any way in which the user asks for GPUs or memory replaces ours, since Slurm refuses two.
    prefixes = {name.partition("-")[0] for name in options}
    gpus = None if prefixes & {"gpus", "gres"} else config.cluster.gpus_per_node
    values = {
        "job-name": config.trainer.output_dir.name,
        "nodes": config.cluster.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": gpus or None,
        "cpus-per-task": slurm.cpus_per_node,
        "exclusive": whole_nodes,
        "mem": 0 if whole_nodes and "mem" not in prefixes else None,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "output": folder.replace("%", "%%") + "/%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{_warning_seconds(slurm)}",
        "requeue" if _requeues(slurm) else "no-requeue": True,
        **options,
    }
    return [
        f"--{name}" if value is True else f"--{name}={_quote(value)}"
        for name, value in values.items()
        if value is not None and value is not False
    ]


def _container_arguments(config: Config, model_cache: Path) -> list[str]:
    """The srun arguments that run a command in `slurm.image`, with the job's inputs and outputs at their own paths."""
    image = config.slurm.image
    if not image:
        return []
    paths = [path for each in stage_configs(config) for path in _input_paths(each)]
    paths += [Path.cwd(), config.trainer.output_dir, model_cache, *config.slurm.mounts]
    teachers = [teacher.path for each in stage_configs(config) for teacher in each.teacher if teacher.path]
    for model in map(Path, [config.model.path, *teachers]):
        if model.exists():  # A branch outlives its checkpoint, and a mount of a deleted folder would fail the job.
            paths.append(model.parent if is_checkpoint(model) else model)
    mounts = sorted({str(path) for path in paths if path.is_absolute()})
    for mount in mounts:
        if "," in mount or ":" in mount:
            raise ConfigError(f"{mount} cannot be mounted in slurm.image: a comma or a colon would split the list")
    pairs = ",".join(f"{mount}:{mount}" for mount in mounts)
    if image.endswith(".sif"):
        gpu_flags = ["--nv"] if config.cluster.gpus_per_node else []
        return ["apptainer", "exec", *gpu_flags, f"--bind={pairs}", "--", image]
    return [f"--container-image={image}", f"--container-mounts={pairs}", f"--container-workdir={Path.cwd()}"]


def _input_paths(config: Config) -> list[Path]:
    """The folders of a run's data and of the user's own code, and the checkpoints and rollouts that it reads."""
    data = [*config.data.train, *config.data.eval]
    method = config.method
    plugins = [*config.named_graders, config.environment.name, method.advantage, method.objective, method.filter]
    patterns = [source.verifiers_id or source.path for source in data] + [
        name.rpartition(":")[0] for name in plugins if name
    ]
    # Of a glob, take the folder before its first wildcard. The "_" stands for a file name, where the cut leaves none.
    paths = [Path(re.split(r"[*?]", pattern)[0] + "_").parent for pattern in patterns]
    paths += [config.rollout.replay_path or Path(), Path(config.evaluation.checkpoint)]
    if adapter := config.model.starting_adapter:
        paths.append(Path(adapter))
    return paths + [Path(candidate) for candidate in config.select.candidates]
