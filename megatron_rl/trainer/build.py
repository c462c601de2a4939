"""Assembles one run, or one stage, and takes it to its end."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config
from megatron_rl.experience.environment_runner import EnvironmentRunner
from megatron_rl.experience.generated import OrderedRollouts, PartialRollouts
from megatron_rl.experience.grading import Grading
from megatron_rl.experience.manager import ReplayedRollouts, RolloutManager
from megatron_rl.experience.supervised import Demonstrations
from megatron_rl.policy.policy import Policy
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.rewards.graders import Graders
from megatron_rl.rewards.probability import ProbabilityReward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.health import config_warnings
from megatron_rl.tracking.records import Listener
from megatron_rl.tracking.reporter import Reporter, check_trackers
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.checkpointer import Checkpointer
from megatron_rl.trainer.engines import policy_and_engine
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from megatron_rl.trainer.guard import CollapseGuard
from megatron_rl.trainer.inputs import Inputs, open_inputs
from megatron_rl.trainer.loop import Loop
from megatron_rl.trainer.performance import Performance
from megatron_rl.trainer.recovery import Progress, Recovery, RunState
from megatron_rl.trainer.resume import find_checkpoint, is_finished
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.group import WorkerGroup
from megatron_rl.workers.servers import place_servers
from megatron_rl.workers.start import start_graders
from moe.upcycle import write_upcycled
from rollout.buffer import RolloutBuffer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """What the runs of one job share."""

    workers: WorkerGroup
    display: Display
    signals: StopSignals


def drive(
    config: Config, session: Session, listener: Listener, inherit: Callable[[Policy], None] = lambda _: None
) -> None:
    """`listener` gets each step's metrics. `inherit` is called if the run has no checkpoint of its own."""
    folder = RunFolder(config)
    workers = session.workers
    if is_finished(folder, config):
        length_key = "sft.epochs" if config.sft.epochs else "trainer.steps"
        _log.info("This run has already finished. Its model is in %s", folder.final_model)
        _log.info("To go on, raise %s. To run it again, add trainer.output_dir=ANOTHER_FOLDER", length_key)
        return
    check_trackers(config)
    inputs = open_inputs(config, workers.on_ranks("hardware")[0], workers.ranks)
    run_spec = inputs.run_spec
    config = inputs.run_spec.config
    folder = RunFolder(config)  # With sft.epochs, the steps are known only now.
    session.display.begin(config.trainer.steps)
    place_servers(config.rollout, workers.on_hosts("host_info"), workers.ranks)  # Refuses what does not fit.
    performance = Performance(run_spec, workers, folder.traces)
    workers.on_ranks("check_with_megatron", run_spec)
    with start_graders(config, inputs.task.graders if inputs.task else ()) as graders:
        session.display.show_phase("weights")
        fingerprints = inputs.fingerprints()  # Downloads and checks the tensors while the other ranks get heartbeats.
        with folder:
            if not is_finished(folder, config):  # Another run may have had the folder in the meantime.
                _Assembly(inputs, session, folder, graders, fingerprints).run(performance, listener, inherit)


@dataclass(frozen=True)
class _Assembly:
    """A run that has passed its checks, and holds its folder."""

    inputs: Inputs
    session: Session
    folder: RunFolder
    graders: Graders
    fingerprints: dict[str, str]

    def run(self, performance: Performance, listener: Listener, inherit: Callable[[Policy], None]) -> None:
        inputs = self.inputs
        session = self.session
        folder = self.folder
        config = inputs.run_spec.config
        task = inputs.task
        checkpoint, progress = self._begin()
        _announce(inputs, session.workers.ranks)
        with self._models(progress.step) as (policy, weight_sync):
            rlpr = _probability_reward(inputs, policy, checkpoint)
            rollouts = _source(inputs, weight_sync, self.graders, rlpr)
            guard = CollapseGuard(config)
            parts = RunState(progress=progress, policy=policy, rollouts=rollouts, guard=guard, weight_sync=weight_sync)
            checkpointer = self._saver(parts, rlpr)
            if checkpoint:
                checkpointer.restore(checkpoint)
            else:
                inherit(policy)
            evaluator = (
                Evaluator(weight_sync.engine, task, self.graders) if weight_sync and task and task.held_out else None
            )
            recovery = Recovery(config, parts, session.workers, folder, checkpointer, session.signals)
            reporter = Reporter(config, folder, session.display, task.tokenizer if task else None, listener)
            with reporter.running(), session.signals:
                Loop(config, parts, evaluator, recovery, reporter, performance).run()

    def _begin(self) -> tuple[Checkpoint | None, Progress]:
        folder = self.folder
        run_spec = self.inputs.run_spec
        progress = Progress()
        checkpoint = find_checkpoint(folder, run_spec.config, self.fingerprints, self.session.workers)
        if checkpoint:
            progress.restore(checkpoint.parts.pop("progress"))
        folder.begin_after(progress.step, reported=not progress.unreported)
        if run_spec.config.model.upcycle and not (checkpoint and folder.upcycled_model.exists()):
            folder.clear_upcycled_model()
            write_upcycled(self.inputs.original, run_spec.model, run_spec.config.trainer.seed)
        return checkpoint, progress

    @contextmanager
    def _models(self, step: int) -> Iterator[tuple[Policy, WeightSync | None]]:
        run_spec = self.inputs.run_spec
        session = self.session
        config = run_spec.config
        if not self.inputs.task or (config.is_supervised and not config.data.eval):
            yield Policy(run_spec, session.workers), None
            return
        session.display.show_phase("engines")
        with policy_and_engine(run_spec, session.workers, self.folder, step) as (policy, engine):
            restarts = config.rollout.max_restarts
            yield policy, WeightSync(policy, engine, session.signals.check, restarts, run_spec.offload)

    def _saver(self, parts: RunState, rlpr: ProbabilityReward | None) -> Checkpointer:
        run_spec = self.inputs.run_spec

        def also_keep(steps: list[int]) -> list[int]:
            epochs = filter(parts.rollouts.ends_epoch, steps if run_spec.config.sft.keep_epochs else [])
            return [*parts.guard.refuges(steps), *epochs]

        stateful = parts.stateful() | ({"rlpr": rlpr} if rlpr else {})
        return Checkpointer(run_spec, self.session.workers, self.folder, self.fingerprints, stateful, also_keep)


def _probability_reward(inputs: Inputs, policy: Policy, checkpoint: Checkpoint | None) -> ProbabilityReward | None:
    """Call it before the actor's weights are restored."""
    if not (task := inputs.task) or "rlpr" not in task.graders:
        return None
    positions = inputs.run_spec.model.architecture.max_positions
    reward = ProbabilityReward(task.config.reward, task.tokenizer, policy.log_probs, positions)
    if checkpoint and "rlpr" in checkpoint.parts:
        reward.restore(checkpoint.parts.pop("rlpr"))
    reward.measure_baselines(task.train, task.train.keys())
    return reward


def _source(
    inputs: Inputs, weight_sync: WeightSync | None, graders: Graders, rlpr: ProbabilityReward | None
) -> RolloutManager:
    config = inputs.run_spec.config
    task = inputs.task
    if inputs.replay:
        return ReplayedRollouts(inputs.replay, config)
    if task and config.is_supervised:
        return Demonstrations(task, config)
    assert task and weight_sync
    runner = EnvironmentRunner(task, graders, task.stream().problem, weight_sync.check_for_stop)
    buffer = RolloutBuffer(
        runner.around(weight_sync.engine), task.train_sampling, config.trainer.seed, config.rollout.group_size
    )
    grading = Grading(runner, Rubric(config))
    if rlpr:
        grading.measure = lambda responses: weight_sync.lend(lambda: rlpr.measure(responses), buffer.pause)
    return (PartialRollouts if config.rollout.mode == "partial" else OrderedRollouts)(buffer, grading, config)


def _announce(inputs: Inputs, ranks: int) -> None:
    run_spec = inputs.run_spec
    task = inputs.task
    config = run_spec.config
    experts = run_spec.model.architecture.experts
    millions = sum(stored.size for stored in run_spec.model.table.values()) / 1e6
    kind = f"{experts.count} experts, top {experts.top_k}" if experts else "dense"
    _log.info(
        "Model: %s%s, %.0fM parameters, %s", config.model.path, " upcycled" * bool(config.model.upcycle), millions, kind
    )
    place = "CUDA" if run_spec.hardware.on_gpu else f"CPU, {run_spec.hardware.threads} threads"
    dtype = run_spec.dtype_name
    backend = "te" if run_spec.use_te else "torch"
    sharing = "on" if run_spec.packing.share_prompts else "off"
    _log.info("Ranks: %d on %s, %s, %s backend, prompt sharing %s", ranks, place, dtype, backend, sharing)
    if (rollout := config.rollout).engine == "sglang" and (config.data.eval or not config.is_supervised):
        servers = f"{len(rollout.urls)} attached" if rollout.urls else f"{rollout.engines} {rollout.placement}"
        servers += ", with offload" * run_spec.offload
        _log.info("SGLang engines: %s, weight sync by %s", servers, run_spec.sync_transport)
    if task:
        _log.info("Prompts: %d to train on, %d held out", len(task.train), len(task.held_out))
    _log.info("Training with %s into %s", config.algorithm.name.upper(), config.trainer.output_dir)
    for doubt in config_warnings(config):
        _log.warning(doubt)
