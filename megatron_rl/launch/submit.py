"""Checks a run, fetches its model, and hands its script to Slurm."""

import shutil
import subprocess
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from megatron_rl.config import Config
from megatron_rl.config.stages import runs_of
from megatron_rl.errors import ConfigError
from megatron_rl.launch.slurm import job_folder, job_script, trainer_ranks

MODEL_CACHE = Path(HF_HUB_CACHE).absolute()


def submit(config: Config, doctor: bool = False) -> tuple[str, Path]:
    """Returns the job's id, and where its script was kept."""
    script = job_script(config, MODEL_CACHE, doctor)
    if shutil.which("sbatch") is None:
        raise ConfigError("found no sbatch. Submit from a Slurm login node, or see the script with --dry-run")
    if not doctor:
        _stage(config)
    try:
        if config.slurm.image:
            MODEL_CACHE.mkdir(parents=True, exist_ok=True)  # It is mounted, even for a local model.
        job_folder(config).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write to {error.filename}: {error.strerror}") from None
    try:
        result = subprocess.run(["sbatch", "--parsable"], input=script, capture_output=True, text=True, timeout=300)
    except subprocess.TimeoutExpired as error:
        raise ConfigError(
            f"sbatch did not answer within {error.timeout:g} s. Check squeue before trying again"
        ) from None
    if result.returncode:
        raise ConfigError(f"Slurm refused the job:\n{result.stderr.strip()}")
    job = result.stdout.split()[-1].partition(";")[0]
    kept = job_folder(config) / f"{job}.sbatch"
    kept.write_text(script, "utf-8")
    return job, kept


def _stage(config: Config) -> None:
    """Compute nodes are often offline, and a mistake should not wait for the queue to show it."""
    from megatron_rl.checkpoints.resume import is_finished
    from megatron_rl.hardware import Hardware
    from megatron_rl.inputs import open_inputs
    from megatron_rl.launch.ray_cluster import require_ray
    from megatron_rl.launch.server_args import check_server_args
    from megatron_rl.pipeline import chained, first_unfinished
    from megatron_rl.tracking.pipeline_folder import PipelineFolder
    from megatron_rl.tracking.reporter import check_trackers
    from megatron_rl.tracking.run_folder import RunFolder
    from moe.reader import WeightReader

    if config.stages and not config.trainer.val_only:
        folder = PipelineFolder(config)
        if first_unfinished(folder, chained(config)) == len(config.stages) and folder.final_model.exists():
            raise ConfigError(f"the run in {folder.path} has finished. To go on with it, add a stage")
    elif not config.trainer.val_only and is_finished(RunFolder(config), config):
        raise ConfigError(f"the run in {config.trainer.output_dir} has finished. To go on with it, raise trainer.steps")
    on_gpu, ranks, rollout = config.cluster.gpus_per_node > 0, trainer_ranks(config), config.rollout
    if on_gpu and rollout.starts_servers:
        colocated = rollout.placement == "colocated"
        if rollout.tp > config.cluster.gpus_per_node or (colocated and rollout.engines * rollout.tp > ranks):
            raise ConfigError(
                f"rollout.engines={rollout.engines} with rollout.tp={rollout.tp} do not fit {ranks} trainer ranks "
                f"on nodes of {config.cluster.gpus_per_node} GPUs"
            )
    hardware = Hardware.at_best(on_gpu)
    runs_here = not (config.slurm.image or config.slurm.python)
    for inputs in (open_inputs(each, hardware, ranks) for each in runs_of(config)):
        WeightReader(inputs.original)
        if runs_here:
            check_server_args(inputs.blueprint, "H100")
            check_trackers(inputs.blueprint.config)
    if runs_here and config.launcher.name == "ray":
        require_ray()
