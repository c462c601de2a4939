"""Writes a config's sbatch script. It needs no torch, and touches no file."""

import re
import shlex
import sys
from pathlib import Path

from megatron_rl.config import Config, dump_config
from megatron_rl.config.stages import runs_of
from megatron_rl.runtime.layout import trainer_ranks
from megatron_rl.utils.errors import ConfigError

# These follow from the config, and the commands below depend on them.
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
_PREAMBLE = """
set -euo pipefail
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((19000 + SLURM_JOB_ID % 1000))
"""
_RAY_TOKEN = """RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
"""
_TORCHRUN_SIGNALS = """export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={}
"""
# A job that saved nothing would fail the same way again, so it is not requeued.
_SUPERVISE = """step=$!
warned=
trap 'warned=1; kill -USR1 $step 2>/dev/null || true' USR1
trap 'kill -TERM $step 2>/dev/null || true' TERM
while kill -0 $step 2>/dev/null; do wait $step || true; done
wait $step && exit
status=$?
if [[ $warned && $(find {checkpoints} -path '*/step_*/state.zip' -newer "$config") ]]; then
    {requeue}
fi
exit $status
"""
_WITH_NODE_RANK = 'PET_NODE_RANK=$SLURM_NODEID PET_MASTER_ADDR=$MASTER_ADDR PET_MASTER_PORT=$MASTER_PORT exec "$@"'


def job_folder(config: Config) -> Path:
    return config.trainer.output_dir / "slurm"


def job_script(config: Config, model_cache: Path, doctor: bool = False) -> str:
    """The script carries the resolved config, so that editing files cannot change a job that waits in the queue."""
    if config.launcher.address:
        raise ConfigError("launcher.address names a running Ray cluster, but a Slurm job starts its own")
    ranks = trainer_ranks(config)
    folder = shlex.quote(str(job_folder(config)))
    sized = config.model_copy(update={"launcher": config.launcher.model_copy(update={"workers": ranks})})
    python = config.slurm.python or ("python3" if config.slurm.image else sys.executable)
    if config.launcher.name == "ray":
        command = [python, "-m", "megatron_rl.launch.slurm_ray", *["--doctor"] * doctor]
    else:
        nodes = config.cluster.nodes
        sizes = [f"--nnodes={nodes}", f"--nproc-per-node={ranks // nodes}"]
        command = ["bash", "-c", _WITH_NODE_RANK, "-", python, "-m", "torch.distributed.run", *sizes]
        command += ["-m", "megatron_rl", "doctor" if doctor else "train"]
    cpus = [f"--cpus-per-task={config.slurm.cpus_per_node}"] * bool(config.slurm.cpus_per_node)
    srun = ["srun", "--kill-on-bad-exit=1", *cpus, *_container(config, model_cache), *command]
    checkpoints = config.trainer.output_dir / ("stages" if config.stages else "checkpoints")
    requeue = 'scontrol requeue "$SLURM_JOB_ID"' if _requeues(config) else "echo 'Saved. Submit it again to resume.'"
    return (
        "#!/bin/bash\n"
        + "".join(f"#SBATCH {directive}\n" for directive in _directives(config))
        + _PREAMBLE
        + f"export HF_HUB_CACHE={shlex.quote(str(model_cache))}\n"
        + (_RAY_TOKEN if config.launcher.name == "ray" else _TORCHRUN_SIGNALS.format(config.slurm.save_seconds))
        + f'\nmkdir -p {folder}\nconfig={folder}/"$SLURM_JOB_ID.yaml"\n'
        + f'printf %s {shlex.quote(dump_config(sized))} >"$config"\n\n'
        + f'{shlex.join(srun)} "$config" &\n'
        + _SUPERVISE.format(checkpoints=shlex.quote(str(checkpoints)), requeue=requeue)
    )


def _warning_seconds(config: Config) -> int:
    """How long before its time limit a job is told to save. A short job keeps half its time for training."""
    limit = re.fullmatch(r"(?:(\d+)-)?([\d:]+)", config.slurm.time or "")
    if not limit:
        return config.slurm.save_seconds
    fields = [*map(int, limit[2].split(":"))]
    units = (3600, 60, 1) if limit[1] or len(fields) == 3 else (60, 1)
    seconds = int(limit[1] or 0) * 86400 + sum(field * unit for field, unit in zip(fields, units, strict=False))
    return min(config.slurm.save_seconds, seconds // 2) or config.slurm.save_seconds


def _requeues(config: Config) -> bool:
    own = {name.replace("_", "-"): str(value) for name, value in config.slurm.options.items()}
    return own.get("requeue") != "false" and own.get("no-requeue") != "true"


def _directives(config: Config) -> list[str]:
    slurm = config.slurm
    folder = str(job_folder(config))
    if "\\" in folder or not folder.isprintable():
        raise ConfigError("trainer.output_dir holds a backslash or a control character, which Slurm cannot take")
    own = {name.replace("_", "-"): value for name, value in slurm.options.items()}
    for name in own.keys() & _RESERVED_OPTIONS:
        raise ConfigError(f"slurm.options.{name} cannot be passed through. Use {_RESERVED_OPTIONS[name]}")
    whole_nodes = not slurm.cpus_per_node
    prefixes = {name.partition("-")[0] for name in own}
    values = {
        "job-name": config.trainer.output_dir.name,
        "nodes": config.cluster.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": None if prefixes & {"gpus", "gres"} else config.cluster.gpus_per_node or None,
        "cpus-per-task": slurm.cpus_per_node,
        "exclusive": whole_nodes,
        "mem": 0 if whole_nodes and "mem" not in prefixes else None,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "output": folder.replace("%", "%%") + "/%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{_warning_seconds(config)}",
        "requeue" if _requeues(config) else "no-requeue": True,
        **{name: {"true": True, "false": False}.get(str(value), value) for name, value in own.items()},
    }
    return [
        f"--{name}" if value is True else f"--{name}={shlex.quote(str(value))}"
        for name, value in values.items()
        if value is not None and value is not False
    ]


def _container(config: Config, model_cache: Path) -> list[str]:
    """Arguments that run what follows in the image, with all that the job reads and writes at the same paths."""
    image = config.slurm.image
    if not image:
        return []
    paths = [path for each in runs_of(config) for path in _read_by(each)]
    paths += [Path.cwd(), Path(config.model.path), config.trainer.output_dir, model_cache, *config.slurm.mounts]
    mounts = sorted({str(path) for path in paths if path.is_absolute()})
    for mount in (mount for mount in mounts if set(mount) & set(",:")):
        raise ConfigError(f"{mount} cannot be mounted in slurm.image: a comma or a colon would split the list")
    pairs = ",".join(f"{mount}:{mount}" for mount in mounts)
    if image.endswith(".sif"):
        return ["apptainer", "exec", *["--nv"] * bool(config.cluster.gpus_per_node), f"--bind={pairs}", "--", image]
    return [f"--container-image={image}", f"--container-mounts={pairs}", f"--container-workdir={Path.cwd()}"]


def _read_by(config: Config) -> list[Path]:
    data = [*config.data.train, *config.data.eval]
    reward = config.reward
    graders = [*reward.names, *(rule.name for rule in reward.by_source), config.evaluation.reward]
    graders += [source.reward for source in data]
    graders += [config.environment.name, config.method.advantage, config.method.objective, config.method.filter]
    files = [*(source.path for source in data), *((name or "").rpartition(":")[0] for name in graders)]
    # Of a glob, the folder before its first wildcard.
    paths = [Path(re.split(r"[*?]", file)[0] + "_").parent for file in files] + [config.rollout.replay_path or Path()]
    return [*paths, Path(config.evaluation.checkpoint), *map(Path, config.select.candidates)]
