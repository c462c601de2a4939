"""Keeps a run's work safe when something goes wrong: it saves on a signal or an error, and rolls back a collapse."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from megatron_rl.algorithms.totals import Metrics
from megatron_rl.experience.manager import Batch, RolloutManager
from megatron_rl.policy.policy import GuardAction, UpdateResult
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.checkpointer import Checkpointer
from megatron_rl.trainer.guard import CollapseGuard
from megatron_rl.trainer.progress import Progress
from megatron_rl.utils.errors import RoutesLostError, Stopped, TrainingError
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.group import WorkerGroup
from rollout.engine import NotFiniteError

_log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0


@dataclass(kw_only=True)
class Recovery:
    progress: Progress
    rollouts: RolloutManager
    weight_sync: WeightSync
    guard: CollapseGuard
    checkpointer: Checkpointer
    workers: WorkerGroup
    folder: RunFolder
    signals: StopSignals
    _last_poll: float = 0.0

    def poll_interrupts(self, now: bool = False) -> None:
        """Raise if a signal asks the run to stop, or a rank has died. Called often during long waits."""
        self.signals.check()
        if now or time.monotonic() - self._last_poll > _POLL_SECONDS:
            self._last_poll = time.monotonic()
            self.checkpointer.writer.poll()
            for number in filter(None, self.workers.stop_signals()):
                self.signals.received = self.signals.received or number
            self.signals.check()

    def check_update(self, step: int, batch: Batch, metrics: Metrics) -> GuardAction:
        """Called just before each optimizer update, which the guard may forbid."""
        self.checkpointer.before_update()
        return self.guard.check(step, {**self.rollouts.guard_metrics(batch), **metrics})

    def roll_back_if_collapsed(self, update: UpdateResult) -> None:
        if update.action == "rollback":
            self._roll_back()
        elif not update.weights_are_finite:
            self.recover_from(NotFiniteError())

    def recover_from(self, error: NotFiniteError) -> None:
        """Roll back if the guard is set to, or else raise. The weights may be broken, so they are not saved."""
        step = self.progress.step
        store = self.folder.checkpoints
        self.progress.is_consistent = False
        if not step or not self.guard.rolls_back:
            raise error
        _log.warning("Collapse guard, after step %d: %s.", step, error)
        self.folder.records.add("guard", {"step": step, "figure": "not_finite", "action": "rollback"})
        self._roll_back()
        if step in store.steps():
            _log.warning("The checkpoint of step %d has those weights. It is now %s", step, store.set_aside(step))

    @contextmanager
    def saving_on_exit(self) -> Iterator[None]:
        try:
            yield
            self.checkpointer.writer.finish()
        except (Exception, Stopped, SystemExit) as error:
            if isinstance(error, Stopped):
                _log.warning("Got %s. Saving, then stopping.", signal.Signals(error.signal).name)
            if isinstance(error, RoutesLostError):
                self.rollouts.retire_all()
            self._save_what_is_whole(is_worth_saving=self.progress.step > 0 or isinstance(error, Stopped))
            raise

    def _roll_back(self) -> None:
        """Weights, optimizer and guard go back. Steps and prompts go on, so that the run does not repeat itself."""
        store = self.folder.checkpoints
        limit = self.guard.config.max_actions
        self.checkpointer.writer.finish()
        self.progress.is_consistent = False  # Collapsed weights are not worth a checkpoint.
        if self.guard.rollbacks >= limit:
            raise TrainingError(f"the run collapsed again, after guard.max_actions={limit} rollbacks")
        checkpoint = store.first_intact(self.guard.healthy(store.steps()), self.workers.find_damage)
        if checkpoint is None:
            raise TrainingError("the run collapsed, and has no healthy checkpoint to roll back to")
        self.weight_sync.sleep_engine()
        self.checkpointer.writer.restore(replace(checkpoint, parts={"policy": checkpoint.parts["policy"]}))
        self.guard.restore_history(checkpoint.parts["guard"])
        self.guard.rollbacks += 1
        self.rollouts.retire_all()
        self.progress.is_consistent = True
        self.checkpointer.must_save = True
        if self.progress.unfinished:
            self.progress.unfinished.rolled_back_to = checkpoint.header.step
        _log.warning("Rolled back to step %d (%d of %d times).", checkpoint.header.step, self.guard.rollbacks, limit)

    def _save_what_is_whole(self, is_worth_saving: bool) -> None:
        store = self.folder.checkpoints
        try:
            if self.workers.is_usable:
                with suppress(RoutesLostError):  # A checkpoint in the making has the buffer as it was, routes and all.
                    self.checkpointer.writer.finish()
                if is_worth_saving and self.progress.is_consistent:
                    self.checkpointer.save_before_exit(self.progress.step)
                self.checkpointer.writer.finish()
        except Exception as error:
            _log.warning("The run stopped early, and could not be saved: %s", error)
        if steps := store.steps():
            _log.warning("The same command resumes after step %d, from %s", steps[0], store.path(steps[0]))
