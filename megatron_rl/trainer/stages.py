"""Runs a config's stages in turn. Each has a run folder of its own, so each resumes as any run does."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megatron_rl.checkpoints.adapter import AdapterCheckpoint, has_adapter
from megatron_rl.checkpoints.export import choose_checkpoint
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config, config_tree
from megatron_rl.config.messages import validated
from megatron_rl.config.stages import SELECTION_KEYS, PlannedStage, continues_adapter, plan_stages, source_stage
from megatron_rl.experience.grading import check_rows
from megatron_rl.experience.rollout_functions import open_rollout_function
from megatron_rl.policy.policy import Policy
from megatron_rl.tracking.records import Listener
from megatron_rl.tracking.run_folder import CHOOSE_ANOTHER, RunFolder
from megatron_rl.tracking.stages_folder import StagesFolder
from megatron_rl.trainer.build import Session
from megatron_rl.trainer.evaluation.selection import chosen_in, list_candidates, select, write_candidate
from megatron_rl.trainer.inputs import starts_upcycled
from megatron_rl.trainer.lora import make_room_for_adapter
from megatron_rl.trainer.resume import changed_keys, is_finished
from megatron_rl.trainer.run import checked_inputs, train_run
from megatron_rl.trainer.starting_adapter import require_adapter_elsewhere
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers.start import start_graders
from moe.errors import InputError
from moe.peft_format import copy_adapter

_log = logging.getLogger(__name__)
_ALWAYS_WORK = {"math", "choice", "numeric"}


@dataclass(frozen=True)
class StageRunner:
    config: Config
    session: Session
    listener: Listener

    def run(self) -> None:
        folder = StagesFolder(self.config)
        stages = chained(self.config)
        first = first_unfinished(folder, stages)
        if first == len(stages) and folder.final_model.exists():
            _log.info("This run has already finished. Its model is in %s", folder.final_model)
            _log.info("To go on, add a stage. To run it again, add trainer.output_dir=ANOTHER_FOLDER")
            return
        self._check(plan_stages(self.config)[first:])
        with folder:
            first = first_unfinished(folder, stages)  # Another run may have had the folder in the meantime.
            folder.begin()
            if any(RunFolder(each.config).adapter.exists() for each in stages):  # Otherwise it is not this run's.
                make_room_for_adapter(folder)
            for number in range(first, len(stages)):
                _log.info("Stage %d of %d: %s", number + 1, len(stages), stages[number].stage.name)
                self._run_stage(stages[number], stages[:number], folder)
                self.session.workers.stop_servers()  # The next stage may need their memory, and no engine.
                self.session.signals.check()
            last = RunFolder(stages[-1].config)
            if last.adapter.exists():
                copy_adapter(last.adapter, make_room_for_adapter(folder))
            folder.finish(last.final_model)
        _log.info("All stages have finished. The model is in %s", folder.final_model)

    def _check(self, stages: Sequence[PlannedStage]) -> None:
        """A mistake in the last stage must not wait for the others to end. The first checks itself as it starts."""
        for stage, config in stages[1:]:
            try:
                inputs = checked_inputs(config, self.session.workers)
                list(list_candidates(config.select.candidates if stage.selects else []))
                if (task := inputs.task) and (task.graders - _ALWAYS_WORK or config.environment.is_multi_turn):
                    with start_graders(config, task.graders) as graders, open_rollout_function(task, graders):
                        check_rows(task, graders)
            except InputError as error:
                error.args = (f"stage {stage.name}: {error}",)
                raise

    def _run_stage(self, planned: PlannedStage, earlier: Sequence[PlannedStage], folder: StagesFolder) -> None:
        if planned.stage.selects:
            self._select(planned.config, earlier)
            return
        listener = folder.stage_listener(planned.stage.name, self.listener)
        train_run(planned.config, self.session, listener, partial(_inherit, planned, earlier))
        self.session.workers.stop_actors()

    def _select(self, config: Config, earlier: Sequence[PlannedStage]) -> None:
        self.session.display.show_phase("select")
        candidates = list(list_candidates(config.select.candidates or [str(earlier[-1].config.trainer.output_dir)]))
        folder = RunFolder(config)
        with folder, self.session.signals:
            folder.supersede(folder.final_model)
            adapter = make_room_for_adapter(folder)
            if _other_settings(folder, config) - {"select.band"}:
                folder.supersede(folder.path / "candidates")
            folder.begin_after(0, reported=False)
            chosen = select(config, candidates, self.session.workers, folder.path, self.session.signals.check)
            if has_adapter(Path(chosen)):
                AdapterCheckpoint(Path(chosen)).write_peft(adapter)
            write_candidate(chosen, folder.final_model)


def chained(config: Config) -> list[PlannedStage]:
    """The stages, each with the model that it starts from."""
    planned = plan_stages(config)
    stages = planned[:1]
    for number, each in enumerate(planned[1:], 1):
        if continues_adapter(each, planned[:number]):
            stages.append(PlannedStage(each.stage, _with_earlier_adapter(each, stages)))
        else:
            stages.append(PlannedStage(each.stage, each.after(stages[-1])))
    return stages


def _with_earlier_adapter(planned: PlannedStage, earlier: Sequence[PlannedStage]) -> Config:
    """The stage's config, starting from the adapter that the stage before leaves, on the same base."""
    source = source_stage(earlier)
    assert source and planned.config.model.lora
    base = source.config.model.model_dump(include={"path", "revision"})
    if source.config.model.upcycle and not starts_upcycled(source.config):
        base = {"path": str(RunFolder(source.config).upcycled_model), "revision": None}
    lora = planned.config.model.lora.model_copy(update={"path": str(RunFolder(earlier[-1].config).adapter)})
    return planned.config.with_values("model", **base, upcycle=None, lora=lora, freeze=[])


def first_unfinished(folder: StagesFolder, stages: Sequence[PlannedStage]) -> int:
    """The number of the first stage with work left. A config that contradicts the folder's stages is refused."""
    folder.require_same_stages(stages)
    require_adapter_elsewhere(stages[0].config, folder)
    for number, planned in enumerate(stages):
        if not _is_finished(planned):
            if later := next((each for each in stages[number + 1 :] if RunFolder(each.config).has_begun()), None):
                raise ConfigError(
                    f"{folder.path} already holds a run. Its stage {later.stage.name} has begun, so "
                    f"{planned.stage.name} must stay finished as it was. {CHOOSE_ANOTHER}"
                )
            return number
    return len(stages)


def latest_stage(config: Config) -> Config:
    """For an evaluation: the last stage that has a model, or else the first."""
    stages = [each.config for each in chained(config)]
    earlier = RunFolder(config).earlier_config()
    if earlier and config.model.starting_adapter not in (None, earlier.model.starting_adapter):
        return stages[0].with_values("trainer", val_only=True)  # Only the first stage would read this other adapter.
    chosen = next((each for each in reversed(stages) if RunFolder(each).has_begun()), stages[0])
    tree = config_tree(chosen)
    folder = RunFolder(chosen)
    tree["trainer"]["val_only"] = True
    if folder.final_model.exists() and not folder.checkpoints.steps():
        tree["model"] |= {"path": str(folder.final_model), "revision": None, "upcycle": None, "lora": None}
    return validated(tree)


def _is_finished(planned: PlannedStage) -> bool:
    folder = RunFolder(planned.config)
    if not planned.stage.selects:
        return is_finished(folder, planned.config)
    return folder.final_model.exists() and not _other_settings(folder, planned.config)


def _other_settings(folder: RunFolder, config: Config) -> set[str]:
    """The keys that have changed since this folder's selection was made."""
    earlier = folder.earlier_config()
    return {key for key in changed_keys(earlier, config) if key.startswith(SELECTION_KEYS)} if earlier else set()


def _inherit(planned: PlannedStage, earlier: Sequence[PlannedStage], policy: Policy) -> None:
    """Load the previous stage's master weights, since its exported model may be rounded, and any state to carry."""
    stage = planned.stage
    carries = stage.carry_optimizer or stage.carry_reference
    path = _last_checkpoint(earlier)
    try:
        checkpoint = choose_checkpoint(path, best=False) if path and path.exists() else None
    except InputError as error:
        checkpoint = None
        _log.warning("%s", error)
    if checkpoint:
        _take_over(planned, checkpoint, policy)
    elif carries:
        raise ConfigError(
            f"stage {stage.name} carries state over from {path}, which is gone or damaged. "
            "Set its carry_optimizer and carry_reference to false"
        )


def _take_over(planned: PlannedStage, checkpoint: Checkpoint, policy: Policy) -> None:
    stage = planned.stage
    lora = planned.config.model.lora
    if lora and not lora.path:  # A new adapter's base is frozen, so the exported model is all that it needs.
        return
    if has_adapter(checkpoint.path) and not lora:
        _take_unrounded_merge(checkpoint, policy)
        return
    if lora and stage.carry_reference:  # If the checkpoint has no reference, that was the base.
        policy.actors.use_base_as_reference()
    policy.inherit(checkpoint, stage.carry_optimizer, stage.carry_reference)


def _take_unrounded_merge(checkpoint: Checkpoint, policy: Policy) -> None:
    try:
        AdapterCheckpoint(checkpoint.path).find_base()
    except InputError:
        _log.warning("The base of %s is gone, so this stage starts from the merged model as saved.", checkpoint.path)
        return
    policy.actors.load_merged(checkpoint.path)


def _last_checkpoint(earlier: Sequence[PlannedStage]) -> Path | None:
    """The checkpoint that the previous stage's model was made from, if it is this run's."""
    if not earlier or (earlier[-1].stage.selects and earlier[-1].config.select.candidates):
        return None
    folder = RunFolder(earlier[-1].config)
    if earlier[-1].stage.selects:
        return RunFolder(earlier[-2].config).checkpoints.folder / Path(chosen_in(folder.path)).name
    return folder.checkpoints.path(folder.records.last_step())
