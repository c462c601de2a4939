"""The training loop."""

from dataclasses import dataclass
from functools import partial

from megatron_rl.config.trainer import TrainerConfig
from megatron_rl.experience.manager import FilteredOutError, RolloutManager
from megatron_rl.policy.policy import Policy
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.tracking.reporter import Reporter
from megatron_rl.trainer.checkpointer import Checkpointer
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from megatron_rl.trainer.evaluation.pairs import PairEvaluator
from megatron_rl.trainer.guard import CollapseGuard
from megatron_rl.trainer.progress import Progress, StepResult, TrainingResult
from megatron_rl.trainer.recovery import Recovery
from megatron_rl.trainer.timer import StepTimer
from rollout.engine import NotFiniteError


@dataclass(frozen=True, kw_only=True)
class Loop:
    config: TrainerConfig
    progress: Progress
    rollouts: RolloutManager
    policy: Policy
    weight_sync: WeightSync
    guard: CollapseGuard
    evaluator: Evaluator | PairEvaluator | None
    checkpointer: Checkpointer
    recovery: Recovery
    reporter: Reporter
    timer: StepTimer
    syncs_every_step: bool
    """False in SFT and DPO, where the engine only evaluates, and in a run without an engine."""

    def run(self) -> None:
        """Train to the last step. A new run begins by finishing step 0, which evaluates the starting model."""
        with self.recovery.saving_on_exit():
            self._push_weights()
            while self.progress.unfinished or self.progress.step < self.config.steps:
                try:
                    result = self.progress.unfinished  # A run that stopped after a commit resumes at phase 5.
                    if result is None:
                        result = self._train_step(self.progress.step + 1)
                    self._finish_step(result)
                except NotFiniteError as error:
                    self.recovery.recover_from(error)
                    self._push_weights()
                except FilteredOutError as error:
                    self.reporter.observe_rewards(error.batch.groups, error.batch.problems, advantages=[])
                    raise
        self.timer.show_phase("saving")
        self.checkpointer.export_model()

    def _train_step(self, step: int) -> StepResult:
        result = StepResult(step)
        with self.timer.whole_step(result):
            # 1. Draw prompts, generate a group of responses to each, score them, and drop the filtered groups.
            with self.timer.phase("rollout", result):
                collect = partial(self.rollouts.collect, step, self.recovery.poll_interrupts)
                batch = self.weight_sync.with_restarts(collect, may_pause=True)
            self.recovery.poll_interrupts(now=True)

            with self.timer.phase("train", result):
                # 2. Compute advantages within the token budget, and make one optimizer update for each mini-batch.
                with self.rollouts.generating_ahead():  # Only in async mode.
                    self.weight_sync.sleep_engine()  # Only if the engine shares the trainer's GPUs.
                    prepared = self.policy.compute_advantages(
                        batch.samples, self.checkpointer.before_update, self.recovery.poll_interrupts
                    )
                    self.reporter.record_samples(step, batch.samples, prepared.advantages, batch.problems)
                    update = self.policy.train(prepared.mini_batches, partial(self.recovery.check_update, step, batch))

                # 3. Commit: the groups leave the buffer. Then reset the reference or roll back, if either is due.
                result.training = TrainingResult(
                    batch=batch,
                    prepared=prepared,
                    update=update,
                    guard_events=self.guard.end_step(step),
                    rollout_metrics=self.rollouts.commit(batch, prepared.mini_batches),
                    reference_was_reset=self.policy.reset_reference_if_due(prepared, update),
                )
                self.reporter.observe_rewards(batch.groups, batch.problems, prepared.advantages)
                self.reporter.record_update(step, update.routers, result.training.guard_events)
                self.progress.commit(result)
                self.recovery.roll_back_if_collapsed(update)
                result.prompt_counts = self.rollouts.prompt_counts()

            # 4. Send the new weights to the engine.
            if self.syncs_every_step:
                self._push_weights(result)
        return result

    def _finish_step(self, result: StepResult) -> None:
        # 5. Evaluate, log and save.
        if self.evaluator and self._evaluation_is_due(result.step):
            if result.step and not self.syncs_every_step:
                self._push_weights(result)
            with self.timer.phase("eval", result):
                folder = self.reporter.evaluation_folder(result.step)
                evaluate = partial(self.evaluator.evaluate, self.recovery.poll_interrupts, folder, result.step)
                result.evaluation = self.weight_sync.with_restarts(evaluate)
        # The engine has this step's weights. They are measured here, so that a step that resumes at phase 5 is too.
        if result.step and self.weight_sync.has_engine and (self.syncs_every_step or result.evaluation):
            result.sync_metrics |= self.policy.sync_metrics()
        self.reporter.record_metrics(self.progress.finish(result))
        self.checkpointer.save_if_due(result)
        self.guard.stop_if_stuck()

    def _evaluation_is_due(self, step: int) -> bool:
        every = self.config.eval_every
        return step in (0, self.config.steps) or bool(every and step % every == 0) or self.rollouts.ends_epoch(step)

    def _push_weights(self, result: StepResult | None = None) -> None:
        with self.timer.phase("sync", result):
            sent_bytes = self.weight_sync.push()
        if result and sent_bytes:
            result.sync_metrics["perf/sync_bytes"] = sent_bytes
