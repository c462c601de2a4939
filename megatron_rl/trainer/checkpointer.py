"""Decides when a run saves and which checkpoints it keeps, and frees the GPU memory that a save needs."""

import logging
import time
from dataclasses import dataclass, field, replace

from megatron_rl.checkpoints.state import EvalScore
from megatron_rl.config.trainer import TrainerConfig
from megatron_rl.experience.manager import RolloutManager
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.tracking.health import warn_of_rounded_export
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.checkpoint_writer import CheckpointWriter
from megatron_rl.trainer.guard import CollapseGuard
from megatron_rl.trainer.lora import save_final_adapter
from megatron_rl.trainer.progress import Progress, StepResult
from megatron_rl.utils.errors import Stopped
from megatron_rl.workers.group import WorkerGroup
from moe.errors import EngineError

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Checkpointer:
    config: TrainerConfig
    keeps_epochs: bool
    progress: Progress
    writer: CheckpointWriter
    folder: RunFolder
    workers: WorkerGroup
    weight_sync: WeightSync
    rollouts: RolloutManager
    guard: CollapseGuard
    must_save: bool = False
    """Set after a rollback, so that a resume does not go back before it."""
    _last_time: float = field(default_factory=time.monotonic)

    def save_if_due(self, result: StepResult) -> None:
        step = result.step
        score = result.evaluation.score if step and result.evaluation else None
        if step == self.config.steps:
            self.save_before_exit(step, score)
        elif self._is_due(step, score) or self.must_save:
            self.must_save = False
            self.weight_sync.sleep_engine()
            self._last_time = time.monotonic()
            self.writer.begin(step, score, on_published=self._prune)
            if self.weight_sync.offloads:  # The tensors must be written before they leave the GPU again.
                self.writer.finish()
                self.weight_sync.push()

    def before_update(self) -> None:
        """The ranks may still be writing the weights that will change. From now until the commit, none may be saved."""
        self.writer.finish()
        self.progress.is_consistent = False

    def save_before_exit(self, step: int, score: EvalScore | None = None) -> None:
        self._take_engine_memory()
        self.writer.begin(step, score, on_published=self._prune)

    def export_model(self) -> None:
        self._take_engine_memory()
        adapter = self.writer.run_spec.adapter
        record = self.writer.adapter_record
        if adapter and record:  # First, since a folder with a final model counts as finished.
            save_final_adapter(adapter, record, self.weight_sync.policy.actors, self.folder)
        self.weight_sync.policy.export(self.folder.final_model)
        _log.info("Saved the model to %s", self.folder.final_model)
        warn_of_rounded_export(self.writer.run_spec, self.weight_sync.policy.actors.merge_error())

    def _is_due(self, step: int, score: EvalScore | None) -> bool:
        config = self.config
        if config.save_minutes is not None and time.monotonic() - self._last_time >= 60 * config.save_minutes:
            return True
        if step == 0:
            return self.guard.rolls_back  # A collapse in the first steps needs a checkpoint to go back to.
        if self.rollouts.ends_epoch(step) or (config.save_every and step % config.save_every == 0):
            return True
        if config.keep_best and score:
            return all(score > each.score for each in self.folder.checkpoints.headers().values() if each.score)
        return False

    def _prune(self) -> None:
        store = self.folder.checkpoints
        steps = store.steps()
        kept: list[int | None] = [*steps[: self.config.keep_checkpoints]]
        if self.config.keep_best:
            kept.append(store.best_step())
        if self.guard.rolls_back:
            kept += self.guard.healthy(steps)[:1]
        if self.keeps_epochs:
            kept += [step for step in steps if self.rollouts.ends_epoch(step)]
        store.prune(kept)

    def _take_engine_memory(self) -> None:
        def refuse_to_wait() -> None:
            raise EngineError("a server that is still starting will not be needed")

        try:
            replace(self.weight_sync, max_restarts=0, poll_interrupts=refuse_to_wait).sleep_engine()
        except (EngineError, Stopped):  # The run is ending, and the servers must not cost us the work.
            self.workers.stop_servers()
