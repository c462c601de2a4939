"""Builds the parts of a run's loop, and restores them from the newest checkpoint."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from megatron_rl.checkpoints.state import Stateful
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config
from megatron_rl.experience.generated import OrderedRollouts, PartialRollouts
from megatron_rl.experience.grading import Grading
from megatron_rl.experience.manager import ReplayedRollouts, RolloutManager
from megatron_rl.experience.rollout_functions import RolloutFunction, RolloutRunner
from megatron_rl.experience.supervised import Demonstrations
from megatron_rl.policy.policy import Policy
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.rewards.graders import Graders
from megatron_rl.rewards.probability import ProbabilityReward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.records import Listener
from megatron_rl.tracking.reporter import Reporter
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.checkpoint_writer import CheckpointWriter
from megatron_rl.trainer.checkpointer import Checkpointer
from megatron_rl.trainer.engines import policy_and_engine
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from megatron_rl.trainer.evaluation.pairs import PairEvaluator
from megatron_rl.trainer.guard import CollapseGuard
from megatron_rl.trainer.inputs import Inputs
from megatron_rl.trainer.loop import Loop
from megatron_rl.trainer.metrics import step_metrics
from megatron_rl.trainer.progress import Progress
from megatron_rl.trainer.recovery import Recovery
from megatron_rl.trainer.resume import find_checkpoint, has_other_data, samples_differently
from megatron_rl.trainer.summary import log_run_summary
from megatron_rl.trainer.timer import StepTimer
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.group import WorkerGroup
from rollout.buffer import RolloutBuffer
from rollout.engine import NoEngine

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """What the runs of one job share."""

    workers: WorkerGroup
    display: Display
    signals: StopSignals


@dataclass(frozen=True)
class LoopBuilder:
    """Holds what a run opens only once. `build` starts the rest, and is called again if a checkpoint is damaged."""

    inputs: Inputs
    session: Session
    folder: RunFolder
    graders: Graders
    rollout_function: RolloutFunction
    fingerprints: dict[str, str]
    listener: Listener
    inherit: Callable[[Policy], None]
    """Gives the policy an earlier stage's state. It is called if the run has no checkpoint of its own."""

    def build(self, cleanup: ExitStack, verify_first: bool) -> Loop:
        """Start the actors and the engine, and restore the newest checkpoint if there is one.

        With `verify_first`, damaged checkpoints are passed over. Without it, loading one raises DamagedError.
        """
        inputs = self.inputs
        config = inputs.run_spec.config
        workers = self.session.workers
        progress = Progress(partial(step_metrics, inputs.run_spec, workers.ranks))
        checkpoint = find_checkpoint(self.folder, config, self.fingerprints, workers, verify_first)
        if checkpoint:
            progress.restore(checkpoint.parts.pop("progress"))
        else:
            self.folder.begin_after(0, reported=False)
        run_spec = inputs.write_starting_model(resumes=checkpoint is not None, workers=workers)
        log_run_summary(inputs, workers.ranks)

        weight_sync = self._start_models(run_spec, progress.step, cleanup)
        policy = cleanup.enter_context(closing(weight_sync.policy))
        rlpr = _probability_reward(inputs, policy, checkpoint)
        rollouts = self._rollout_manager(weight_sync, rlpr, cleanup)
        guard = CollapseGuard(config.guard, config.algorithm.updates_per_rollout, config.algorithm.trains_on_pairs)

        parts: dict[str, Stateful] = {"progress": progress, "policy": policy, "source": rollouts, "guard": guard}
        if rlpr:
            parts["rlpr"] = rlpr
        writer = CheckpointWriter(run_spec, policy, self.folder, self.fingerprints, parts)
        if checkpoint:
            with workers.verifying(checkpoint):
                writer.restore(checkpoint)
            self.folder.begin_after(progress.step, reported=not progress.unfinished)  # Only now is the step certain.
            self.graders.have_worked = progress.step > 0
            _adapt_to_changes(checkpoint, config, self.fingerprints, rollouts, guard)
        else:
            self.inherit(policy)
        return self._assemble(run_spec, progress, weight_sync, rollouts, guard, writer)

    def _start_models(self, run_spec: RunSpec, step: int, cleanup: ExitStack) -> WeightSync:
        """Start the policy and, if the run generates, its engine. The result holds both."""
        session = self.session
        if not self.inputs.needs_engine:
            return WeightSync(Policy(run_spec, session.workers), NoEngine())
        session.display.show_phase("engines")
        policy, engine = cleanup.enter_context(policy_and_engine(run_spec, session.workers, self.folder, step))
        return WeightSync(policy, engine, run_spec.offload, run_spec.config.rollout.max_restarts, session.signals.check)

    def _rollout_manager(
        self, weight_sync: WeightSync, rlpr: ProbabilityReward | None, cleanup: ExitStack
    ) -> RolloutManager:
        config = self.inputs.run_spec.config
        if self.inputs.replay:
            return ReplayedRollouts(self.inputs.replay, config.algorithm)
        task = self.inputs.task
        assert task
        if config.is_supervised:
            return Demonstrations(task, config.algorithm, config.sft)
        runner = RolloutRunner(task, self.rollout_function, held_out=False)
        sampler = cleanup.enter_context(closing(runner.sampler(weight_sync.engine)))
        buffer = RolloutBuffer(sampler, task.train_sampling, config.trainer.seed, config.rollout.group_size)
        grading = Grading(task, runner, self.graders, Rubric(config))
        if rlpr:
            grading.measure = lambda responses: weight_sync.during_rollout(
                partial(rlpr.measure, responses), buffer.pause
            )
        manager = PartialRollouts if config.rollout.mode == "partial" else OrderedRollouts
        return manager(
            buffer, grading, config.rollout, config.algorithm, config.trainer.steps, config.trained_group_size
        )

    def _evaluator(self, weight_sync: WeightSync) -> Evaluator | PairEvaluator | None:
        task = self.inputs.task
        if not task or not task.held_out:
            return None
        if task.holds_out_pairs:
            return PairEvaluator(weight_sync.policy.actors, task)
        return Evaluator(weight_sync.engine, task, self.graders, self.rollout_function)

    def _assemble(
        self,
        run_spec: RunSpec,
        progress: Progress,
        weight_sync: WeightSync,
        rollouts: RolloutManager,
        guard: CollapseGuard,
        writer: CheckpointWriter,
    ) -> Loop:
        """Join the restored parts with those that no checkpoint holds."""
        config = self.inputs.run_spec.config
        task = self.inputs.task
        session = self.session
        workers = session.workers
        folder = self.folder
        checkpointer = Checkpointer(
            config=config.trainer,
            keeps_epochs=config.sft.keep_epochs,
            progress=progress,
            writer=writer,
            folder=folder,
            workers=workers,
            weight_sync=weight_sync,
            rollouts=rollouts,
            guard=guard,
        )
        recovery = Recovery(
            progress=progress,
            rollouts=rollouts,
            weight_sync=weight_sync,
            guard=guard,
            checkpointer=checkpointer,
            workers=workers,
            folder=folder,
            signals=session.signals,
        )
        return Loop(
            config=config.trainer,
            progress=progress,
            rollouts=rollouts,
            policy=weight_sync.policy,
            weight_sync=weight_sync,
            guard=guard,
            evaluator=self._evaluator(weight_sync),
            checkpointer=checkpointer,
            recovery=recovery,
            reporter=Reporter(config, folder, session.display, task.tokenizer if task else None, self.listener),
            syncs_every_step=run_spec.has_engine and not config.is_supervised,
            timer=StepTimer(config.trainer, workers, weight_sync.engine, folder.traces, session.display.show_phase),
        )


def _adapt_to_changes(
    checkpoint: Checkpoint, config: Config, fingerprints: dict[str, str], rollouts: RolloutManager, guard: CollapseGuard
) -> None:
    """A resumed run may have other data or sampling settings, which the responses in its buffer would not fit."""
    if checkpoint.header.fingerprints.get("teacher") != fingerprints.get("teacher"):
        _log.warning("The teacher's weights are not those that the run has learnt from so far.")
        guard.forget_history()
    if has_other_data(checkpoint.header.fingerprints, fingerprints):
        _log.warning("data.train has changed, so the responses that were under way are dropped.")
        rollouts.retire_all()
    elif samples_differently(checkpoint, config):
        _log.info("The sampling settings have changed, so the responses that were under way start again.")
        rollouts.sample_again()
    else:
        return
    guard.forget_history()  # Entropy and length may now jump, without any collapse.


def _probability_reward(inputs: Inputs, policy: Policy, checkpoint: Checkpoint | None) -> ProbabilityReward | None:
    """RLPR's baselines come from the starting model, so this must run before a checkpoint's weights are loaded."""
    task = inputs.task
    if not task or "rlpr" not in task.graders:
        return None
    reward = ProbabilityReward(task.config.reward, task.tokenizer, policy.log_probs, task.max_positions)
    if checkpoint and "rlpr" in checkpoint.parts:
        reward.restore(checkpoint.parts.pop("rlpr"))
    reward.measure_baselines(task.train, task.train.keys())
    return reward
