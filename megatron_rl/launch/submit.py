"""Checks a run, downloads its model, and submits its job script to Slurm."""

import logging
import shutil
import subprocess
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from megatron_rl.config import Config
from megatron_rl.launch.preflight import check_job
from megatron_rl.launch.slurm import job_folder, job_script
from megatron_rl.utils.errors import ConfigError

_log = logging.getLogger(__name__)
MODEL_CACHE = Path(HF_HUB_CACHE).absolute()


def dry_run(config: Config, doctor: bool = False) -> str:
    """Checks the job and returns its script. Comments at the end of the script say what could not be checked."""
    script = job_script(config, MODEL_CACHE, doctor)
    unchecked = [] if doctor else check_job(config, fetch_weights=False)
    return script + "".join(f"# This dry run did not check {what}.\n" for what in unchecked)


def submit(config: Config, doctor: bool = False) -> tuple[str, Path]:
    """Submits the job. Returns its id, and the path of a copy of its script."""
    script = job_script(config, MODEL_CACHE, doctor)
    if shutil.which("sbatch") is None:
        raise ConfigError("found no sbatch. Submit from a Slurm login node, or see the script with --dry-run")
    if not doctor:
        for what in check_job(config, fetch_weights=True):
            _log.warning("Submitting without a check of %s.", what)
    try:
        if config.slurm.image:
            MODEL_CACHE.mkdir(parents=True, exist_ok=True)  # The container mounts it, even for a local model.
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
    copy = job_folder(config) / f"{job}.sbatch"
    copy.write_text(script, "utf-8")
    return job, copy
