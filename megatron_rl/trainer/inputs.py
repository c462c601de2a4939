"""Opens everything that a run reads. All that can be refused is refused here, before any weight is loaded."""

import logging
import shutil
from dataclasses import dataclass, replace

from megatron_rl.checkpoints.files import find_damage
from megatron_rl.checkpoints.reader import open_weights
from megatron_rl.checkpoints.store import DamageCheck
from megatron_rl.config import Config
from megatron_rl.config.model import UpcycleConfig
from megatron_rl.experience.supervised import steps_per_epoch
from megatron_rl.experience.task import Task, load_task
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.run_spec import RunSpec, resolve_run_spec
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer import branch
from megatron_rl.trainer.starting_adapter import require_unmerged_adapter
from megatron_rl.trainer.teachers import check_teachers
from megatron_rl.utils import plugins
from megatron_rl.workers.group import WorkerGroup
from moe.folder import ModelFolder
from moe.opening import open_model
from moe.peft_reader import source_fingerprint
from moe.upcycle import plan_upcycling, write_upcycled
from rollout.replay import ReplayEngine

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    original: ModelFolder
    """The model before any upcycling."""
    run_spec: RunSpec
    replay: ReplayEngine | None
    task: Task | None
    """Absent when nothing is generated."""

    @property
    def upcycles(self) -> bool:
        return self.run_spec.model.architecture != self.original.architecture

    @property
    def needs_engine(self) -> bool:
        """The run spec alone cannot tell: only the rows show if `data.eval` holds pairs, which need no engine."""
        return self.run_spec.has_engine and not (self.task and self.task.holds_out_pairs)

    def fingerprints(self, inspect: DamageCheck = find_damage) -> dict[str, str]:
        """Hashes of what the run reads, by which a resumed run notices a change. It checks the weights' files."""
        fingerprints = {"model.path": open_weights(self.original, inspect).fingerprint()}
        adapter = self.run_spec.adapter
        if adapter and adapter.source:
            fingerprints["model.lora.path"] = source_fingerprint(adapter)
        if teachers := self.run_spec.teachers.values():
            fingerprints["teacher"] = " ".join(open_weights(each, inspect).fingerprint() for each in teachers)
        if self.task and not self.replay:
            fingerprints["data.train"] = self.task.fingerprint()
            fingerprints["answers"] = self.task.train.answers_fingerprint()
            fingerprints["rows"] = self.task.train.rows_fingerprint()
        return fingerprints

    def write_starting_model(self, resumes: bool, workers: WorkerGroup | None = None) -> RunSpec:
        """Writes any form of the model that the run keeps in its folder, and returns the run spec that reads it."""
        run_spec = self.run_spec
        config = run_spec.config
        folder = RunFolder(config)
        inputs = self
        if self.original.checkpoint:
            branch.write_copy(config, workers)
            inputs = replace(self, original=open_model(branch.copy_folder(config)))
        if inputs.upcycles:
            if not (resumes and folder.upcycled_model.exists()):
                shutil.rmtree(folder.upcycled_model, ignore_errors=True)
                write_upcycled(inputs.original, run_spec.model, config.trainer.seed)
            return run_spec
        return replace(run_spec, model=inputs.original)


def open_inputs(config: Config, hardware: Hardware, ranks: int) -> Inputs:
    for choice in (config.method.advantage, config.method.objective, config.method.filter):
        if ":" in choice:
            plugins.load(choice)
    require_unmerged_adapter(config)
    original = open_model(branch.model_source(config))
    model = as_trained(config, original)
    run_spec = replace(resolve_run_spec(config, model, hardware, ranks), is_branch=branch.is_branch(config))
    replay_path = config.rollout.replay_path
    steps = config.trainer.steps
    replay = None
    if replay_path:
        needs_rewards = config.algorithm.needs_rewards
        replay = ReplayEngine(replay_path, model.architecture, steps, _needed_fields(config), needs_rewards)
        if config.needs_sampling_mask and replay.lacks_sampling_masks:
            _log.warning(
                "%s has responses without a sampling_mask. rollout.top_p and rollout.top_k have no effect on those, "
                "which are trained on over the whole vocabulary.",
                replay_path,
            )
    task = load_task(config, original, run_spec.records_routes) if config.data.eval or not replay else None
    check_teachers(run_spec, original, task, replay)
    if task and config.sft.epochs:
        steps = config.sft.epochs * steps_per_epoch(config.sft, len(task.train))
        run_spec = replace(run_spec, config=config.with_values("trainer", steps=steps))
    return Inputs(original, run_spec, replay, task)


def as_trained(config: Config, original: ModelFolder) -> ModelFolder:
    """The model after any upcycling or branching, which need not have been written yet."""
    upcycle = config.model.upcycle
    if upcycle and not (branch.is_branch(config) and _is_upcycled(original, upcycle)):
        return plan_upcycling(original, RunFolder(config).upcycled_model, **dict(upcycle))
    if original.checkpoint:
        return replace(original, path=branch.copy_folder(config))
    return original


def starts_upcycled(config: Config) -> bool:
    """Whether the run branches from a model that is already upcycled as it asks, and so writes no `upcycled/`."""
    upcycle = config.model.upcycle
    return bool(upcycle and branch.is_branch(config) and _is_upcycled(open_model(branch.model_source(config)), upcycle))


def _is_upcycled(model: ModelFolder, upcycle: UpcycleConfig) -> bool:
    """Whether the model has the experts that `upcycle` asks for, as a checkpoint of a run with that setting has."""
    experts = model.architecture.experts
    if experts is None:
        return False
    has_width = upcycle.expert_width in (None, experts.width)
    return has_width and experts.count == upcycle.experts and experts.top_k == upcycle.top_k


def _needed_fields(config: Config) -> dict[str, str]:
    """The optional fields that saved rollouts must have, each with the setting that would do without it."""
    needs = [
        ("routes", "router.replay=none", config.router.replay == "rollout"),
        ("logprobs", "algorithm.off_policy_mask=null", config.algorithm.off_policy_mask is not None),
        ("logprobs", "algorithm.correction=none", config.method.correction != "none"),
    ]
    return {field: remedy for field, remedy, needed in needs if needed}
