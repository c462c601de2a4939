"""The checks that `submit` makes before a job is queued, so that a mistake does not wait in the queue to be found."""

from dataclasses import replace

from megatron_rl.config import Config
from megatron_rl.config.stages import stage_configs
from megatron_rl.runtime.devices import USUAL_GPU, Device, known_device
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.layout import trainer_ranks
from megatron_rl.runtime.run_spec import RunSpec, resolve_run_spec
from megatron_rl.tools.plan.placement import placement_problems
from megatron_rl.tools.plan.plan import plans_of
from megatron_rl.tools.plan.shapes import PUBLISHED, published_shape
from megatron_rl.tracking.reporter import check_trackers
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.stages_folder import StagesFolder
from megatron_rl.trainer.inputs import as_trained, open_inputs
from megatron_rl.trainer.resume import is_finished
from megatron_rl.trainer.stages import chained, first_unfinished
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers.ray_cluster import require_ray
from megatron_rl.workers.server_args import check_server_args
from moe.errors import ModelError
from moe.opening import open_model
from moe.reader import WeightReader


def check_job(config: Config, fetch_weights: bool) -> list[str]:
    """Raises if the job would fail at its start, and returns a description of each thing that could not be checked.

    With `fetch_weights` it downloads the model, since compute nodes are often offline, and leaves nothing unchecked.
    """
    _require_unfinished(config)
    ranks = trainer_ranks(config)
    device = known_device(config.cluster.gpu or USUAL_GPU)
    if problems := list(placement_problems(config, ranks)):
        raise ConfigError("\n".join(problems))
    hardware = replace(Hardware.assumed(on_gpu=config.cluster.gpus_per_node > 0), name=device.name)
    try:
        original = open_model(config.model.path)
    except ModelError:
        if fetch_weights or config.model.path not in PUBLISHED:
            raise
        # A dry run can go on without the hub if the model's shape is one of those that we ship.
        model = as_trained(config, published_shape(config.model.path))
        _check_compute_nodes(
            config, [resolve_run_spec(each, model, hardware, ranks) for each in stage_configs(config)], device
        )
        return [f"the data, the tokenizer and the weights, since the hub did not supply {config.model.path}"]
    _check_compute_nodes(
        config, [open_inputs(each, hardware, ranks).run_spec for each in stage_configs(config)], device
    )
    if not (fetch_weights or original.is_local):
        return [f"the weights of {config.model.path}, which a dry run does not download"]
    WeightReader(original)  # Downloads the weights, and checks their files.
    return []


def _require_unfinished(config: Config) -> None:
    if config.trainer.val_only:
        return
    if config.stages:
        folder = StagesFolder(config)
        if first_unfinished(folder, chained(config)) == len(config.stages) and folder.final_model.exists():
            raise ConfigError(f"the run in {folder.path} has finished. To go on with it, add a stage")
    elif is_finished(RunFolder(config), config):
        raise ConfigError(f"the run in {config.trainer.output_dir} has finished. To go on with it, raise trainer.steps")


def _check_compute_nodes(config: Config, run_specs: list[RunSpec], device: Device) -> None:
    """Checks that the run fits the GPUs, and that the libraries it needs are installed and accept its settings."""
    if config.cluster.gpu and config.cluster.gpus_per_node:
        for name, plan in plans_of(config, run_specs[0].model, device).items():
            if problems := plan.figures()["problems"]:
                stage = f"stage {name}" if config.stages else "the run"
                raise ConfigError(
                    f"{stage} does not fit cluster.gpu={config.cluster.gpu}: {'; '.join(problems)}. "
                    "`megatron-rl plan` lists the layouts that do, and cluster.gpu=null skips this check"
                )
    if config.slurm.image or config.slurm.python:  # The job runs in another environment than this process.
        return
    for run_spec in run_specs:
        check_server_args(run_spec, device.name)
        check_trackers(run_spec.config)
    if config.launcher.name == "ray":
        require_ray()
