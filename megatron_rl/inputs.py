"""Opens everything that a run reads. All that can be refused is refused here, before any weight is loaded."""

from dataclasses import dataclass, replace

from megatron_rl import plugins
from megatron_rl.blueprint import Blueprint, draw_blueprint
from megatron_rl.collection.supervised import steps_per_epoch
from megatron_rl.config import Config
from megatron_rl.hardware import Hardware
from megatron_rl.task import Task, load_task
from megatron_rl.tracking.run_folder import RunFolder
from moe.folder import ModelFolder, open_model
from moe.reader import WeightReader
from moe.upcycle import plan_upcycling
from rollout.replay import ReplayEngine


@dataclass(frozen=True)
class Inputs:
    original: ModelFolder
    """The model before any upcycling."""
    blueprint: Blueprint
    replay: ReplayEngine | None
    task: Task | None
    """Absent when nothing is generated."""

    def fingerprints(self) -> dict[str, str]:
        prompts = {"data.train": self.task.fingerprint()} if self.task and not self.replay else {}
        return {"model.path": WeightReader(self.original).fingerprint(), **prompts}


def open_inputs(config: Config, hardware: Hardware, ranks: int) -> Inputs:
    for choice in (config.method.advantage, config.method.objective, config.method.filter):
        if ":" in choice:
            plugins.load(choice)
    original = open_model(config.model.path)
    model = as_trained(config, original)
    blueprint = draw_blueprint(config, model, hardware, ranks)
    replay_path, steps = config.rollout.replay_path, config.trainer.steps
    replay = ReplayEngine(replay_path, model.architecture, steps, _needed_fields(config)) if replay_path else None
    task = load_task(config, original, blueprint.records_routes) if config.data.eval or not replay else None
    if task and config.sft.epochs:
        steps = config.sft.epochs * steps_per_epoch(config, len(task.train))
        blueprint = replace(blueprint, config=config.with_steps(steps))
    return Inputs(original, blueprint, replay, task)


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
