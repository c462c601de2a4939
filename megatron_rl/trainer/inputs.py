"""Opens everything that a run reads. All that can be refused is refused here, before any weight is loaded."""

from dataclasses import dataclass, replace

from megatron_rl.config import Config
from megatron_rl.experience.supervised import steps_per_epoch
from megatron_rl.experience.task import Task, load_task
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.run_spec import RunSpec, resolve_run_spec
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.utils import plugins
from moe.folder import ModelFolder
from moe.opening import open_model
from moe.reader import WeightReader
from moe.upcycle import plan_upcycling
from rollout.replay import ReplayEngine


@dataclass(frozen=True)
class Inputs:
    original: ModelFolder
    """The model before any upcycling."""
    run_spec: RunSpec
    replay: ReplayEngine | None
    task: Task | None
    """Absent when nothing is generated."""

    def fingerprints(self) -> dict[str, str]:
        """Hashes of what the run reads, by which a resumed run notices a change."""
        fingerprints = {"model.path": WeightReader(self.original).fingerprint()}
        if self.task and not self.replay:
            fingerprints["data.train"] = self.task.fingerprint()
            fingerprints["answers"] = self.task.train.answers_fingerprint()
            fingerprints["rows"] = self.task.train.rows_fingerprint()
        return fingerprints


def open_inputs(config: Config, hardware: Hardware, ranks: int) -> Inputs:
    for choice in (config.method.advantage, config.method.objective, config.method.filter):
        if ":" in choice:
            plugins.load(choice)
    original = open_model(config.model.path)
    model = as_trained(config, original)
    run_spec = resolve_run_spec(config, model, hardware, ranks)
    replay_path = config.rollout.replay_path
    steps = config.trainer.steps
    replay = ReplayEngine(replay_path, model.architecture, steps, _needed_fields(config)) if replay_path else None
    task = load_task(config, original, run_spec.records_routes) if config.data.eval or not replay else None
    if task and config.sft.epochs:
        steps = config.sft.epochs * steps_per_epoch(config.sft, len(task.train))
        run_spec = replace(run_spec, config=config.with_values("trainer", steps=steps))
    return Inputs(original, run_spec, replay, task)


def as_trained(config: Config, original: ModelFolder) -> ModelFolder:
    """The model after any upcycling, which need not have been written yet."""
    if config.model.upcycle:
        return plan_upcycling(original, RunFolder(config).upcycled_model, **dict(config.model.upcycle))
    return original


def _needed_fields(config: Config) -> dict[str, str]:
    """The optional fields that saved rollouts must have, each with the setting that would do without it."""
    needs = [
        ("routes", "router.replay=none", config.router.replay == "rollout"),
        ("logprobs", "algorithm.off_policy_mask=null", config.algorithm.off_policy_mask is not None),
        ("logprobs", "algorithm.correction=none", config.method.correction != "none"),
    ]
    return {field: remedy for field, remedy, needed in needs if needed}
