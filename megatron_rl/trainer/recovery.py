"""Keeps a run's work safe: it saves when due, on a signal and on an error, and rolls back after a collapse."""

import logging
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from megatron_rl.checkpoints.state import EvalScore, State, Stateful
from megatron_rl.config import Config
from megatron_rl.experience.manager import RolloutManager
from megatron_rl.policy.policy import Policy
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.checkpointer import Checkpointer
from megatron_rl.trainer.guard import CollapseGuard
from megatron_rl.trainer.resume import inspecting_on
from megatron_rl.utils.errors import RoutesLostError, Stopped, TrainingError
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.group import WorkerGroup
from moe.errors import EngineError
from rollout.engine import NotFiniteError

_log = logging.getLogger(__name__)
_POLL_INTERRUPTS_SECONDS = 1.0


@dataclass
class Progress:
    step: int = 0
    unreported: dict[str, float] | None = field(default_factory=lambda: dict[str, float](step=0))
    """The last step's metrics, until its evaluation has joined them."""
    mid_update: bool = False
    """Whether the weights may be ahead of everything else."""

    def complete(self, step: int, metrics: dict[str, float]) -> None:
        self.step = step
        self.unreported = metrics
        self.mid_update = False

    def state(self) -> State:
        return {"step": self.step, "unreported": self.unreported and dict(self.unreported)}

    def restore(self, state: State) -> None:
        self.step = state["step"]
        self.unreported = state["unreported"]


@dataclass(frozen=True, kw_only=True)
class RunState:
    """Those of a run that its steps change."""

    progress: Progress
    policy: Policy
    rollouts: RolloutManager
    guard: CollapseGuard
    weight_sync: WeightSync | None

    def stateful(self) -> dict[str, Stateful]:
        """By their names in a checkpoint."""
        return {"progress": self.progress, "policy": self.policy, "source": self.rollouts, "guard": self.guard}


class Recovery:
    def __init__(
        self,
        config: Config,
        parts: RunState,
        workers: WorkerGroup,
        folder: RunFolder,
        checkpointer: Checkpointer,
        signals: StopSignals,
    ) -> None:
        self.config = config
        self.workers = workers
        self.folder = folder
        self.checkpointer = checkpointer
        self.signals = signals
        self.progress = parts.progress
        self.policy = parts.policy
        self.rollouts = parts.rollouts
        self.guard = parts.guard
        self.weight_sync = parts.weight_sync
        self._last_poll = 0.0
        self._rolled_back = False

    def poll_interrupts(self, now: bool = False) -> None:
        """Called often during long waits. It also notices a rank that has died."""
        self.signals.check()
        if now or time.monotonic() - self._last_poll > _POLL_INTERRUPTS_SECONDS:
            self._last_poll = time.monotonic()
            self.checkpointer.poll()
            for number in filter(None, self.workers.on_ranks("stop_signal")):
                self.signals.received = self.signals.received or number
            self.signals.check()

    def before_weights_change(self) -> None:
        self.checkpointer.finish()
        self.progress.mid_update = True

    def before_offload(self) -> None:
        if self.weight_sync and self.weight_sync.offloads:
            self.checkpointer.finish()

    def after_step(self, metrics: Mapping[str, float]) -> None:
        step = self.progress.step
        guard = self.config.guard
        score = (metrics["eval/accuracy"], metrics["eval/reward"]) if step and "eval/accuracy" in metrics else None
        last = step == self.config.trainer.steps
        first_refuge = step == 0 and guard.action == "rollback"
        if (
            last
            or first_refuge
            or self._rolled_back
            or self.rollouts.ends_epoch(step)
            or self.checkpointer.is_due(step, score)
        ):
            self._rolled_back = False
            self._save(score, going_on=not last)
        if self.guard.has_skipped_too_long:
            raise TrainingError(
                f"the guard has skipped updates in more than guard.max_actions={guard.max_actions} steps in a row"
            )

    def roll_back(self) -> None:
        """Weights, optimizer and guard go back. Steps and prompts go on, so that the run does not repeat itself."""
        store = self.folder.checkpoints
        limit = self.config.guard.max_actions
        self.checkpointer.finish()
        self.progress.mid_update = True  # Nor are collapsed weights worth a checkpoint.
        if self.guard.rollbacks >= limit:
            raise TrainingError(f"the run collapsed again, after guard.max_actions={limit} rollbacks")
        checkpoint = store.first_whole(self.guard.healthy(store.steps()), inspecting_on(self.workers))
        if checkpoint is None:
            raise TrainingError("the run collapsed, and has no healthy checkpoint to roll back to")
        if self.weight_sync:
            self.weight_sync.to_trainer()
        self.checkpointer.restore(replace(checkpoint, parts={"policy": checkpoint.parts["policy"]}))
        self.guard.recall(checkpoint.parts["guard"])
        self.guard.rollbacks += 1
        self.rollouts.retire_all()
        self.progress.mid_update = False
        self._rolled_back = True
        if self.progress.unreported:
            self.progress.unreported["guard/rolled_back_to"] = checkpoint.header.step
        _log.warning("Rolled back to step %d (%d of %d times).", checkpoint.header.step, self.guard.rollbacks, limit)

    def recover_from(self, error: NotFiniteError) -> None:
        """The weights may be broken, so they are not saved."""
        step = self.progress.step
        store = self.folder.checkpoints
        self.progress.mid_update = True
        if not step or self.config.guard.action != "rollback":
            raise error
        _log.warning("Collapse guard, after step %d: %s.", step, error)
        self.folder.records.add("guard", {"step": step, "figure": "not_finite", "action": "rollback"})
        self.roll_back()
        if step in store.steps():
            _log.warning("The checkpoint of step %d has those weights. It is now %s", step, store.set_aside(step))

    @contextmanager
    def saving_on_the_way_out(self) -> Iterator[None]:
        try:
            yield
            self.checkpointer.finish()
        except (Exception, Stopped, SystemExit) as error:
            if isinstance(error, Stopped):
                _log.warning("Got %s. Saving, then stopping.", signal.Signals(error.signal).name)
            if isinstance(error, RoutesLostError):
                self.rollouts.retire_all()
            self._rescue(worth_it=self.progress.step > 0 or isinstance(error, Stopped))
            raise

    def export(self) -> None:
        self._take_memory()
        self.policy.export(self.folder.final_model)
        _log.info("Saved the model to %s", self.folder.final_model)

    def _save(self, score: EvalScore | None, going_on: bool) -> None:
        if going_on and self.weight_sync:
            self.weight_sync.to_trainer()
        else:
            self._take_memory()
        self.checkpointer.begin(self.progress.step, score)
        if going_on and self.weight_sync and self.weight_sync.offloads:
            self.checkpointer.finish()
            self.weight_sync.to_engine()

    def _take_memory(self) -> None:
        if self.weight_sync:
            try:
                replace(self.weight_sync, max_restarts=0).to_trainer()
            except (EngineError, Stopped):  # The run is ending, and the servers must not cost us the work.
                self.workers.on_hosts("stop_servers")

    def _rescue(self, worth_it: bool) -> None:
        try:
            if self.workers.in_step:
                if worth_it and not self.progress.mid_update:
                    self._save(None, going_on=False)
                self.checkpointer.finish()
        except Exception as error:
            _log.warning("The run stopped early, and could not be saved: %s", error)
        if steps := self.folder.checkpoints.steps():
            _log.warning(
                "The same command resumes after step %d, from %s", steps[0], self.folder.checkpoints.path(steps[0])
            )
