"""Assembles one run, or one stage, and takes it to its end."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from megatron_rl.checkpoints.resume import find_checkpoint, is_finished
from megatron_rl.checkpoints.saver import Saver
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.collapse import Guard
from megatron_rl.collection.generated import FirstToFinish, InDrawOrder
from megatron_rl.collection.grading import Grading
from megatron_rl.collection.source import Replayed, Source
from megatron_rl.collection.supervised import Supervised
from megatron_rl.config import Config
from megatron_rl.engines import policy_and_engine
from megatron_rl.environments.director import Director
from megatron_rl.evaluation.evaluator import Evaluator
from megatron_rl.handover import Handover
from megatron_rl.inputs import Inputs, open_inputs
from megatron_rl.keeper import Keeper, Parts, Progress
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.launch.servers import place_servers
from megatron_rl.launch.start import start_graders
from megatron_rl.loop import Loop
from megatron_rl.policy import Policy
from megatron_rl.rewards.graders import Graders
from megatron_rl.rewards.probability import ProbabilityReward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.stopping import StopSignals
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.health import doubts
from megatron_rl.tracking.performance import Performance
from megatron_rl.tracking.records import Listener
from megatron_rl.tracking.reporter import Reporter, check_trackers
from megatron_rl.tracking.run_folder import RunFolder
from moe.upcycle import write_upcycled
from rollout.pool import Pool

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
    folder, workers = RunFolder(config), session.workers
    if is_finished(folder, config):
        length_key = "sft.epochs" if config.sft.epochs else "trainer.steps"
        _log.info("This run has already finished. Its model is in %s", folder.final_model)
        _log.info("To go on, raise %s. To run it again, add trainer.output_dir=ANOTHER_FOLDER", length_key)
        return
    check_trackers(config)
    inputs = open_inputs(config, workers.on_ranks("hardware")[0], workers.ranks)
    blueprint, config = inputs.blueprint, inputs.blueprint.config
    folder = RunFolder(config)  # With sft.epochs, the steps are known only now.
    session.display.begin(config.trainer.steps)
    place_servers(config.rollout, workers.on_hosts("site"), workers.ranks)  # Refuses what does not fit.
    performance = Performance(blueprint, workers, folder.traces)
    workers.on_ranks("check_with_megatron", blueprint)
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
        inputs, session, folder = self.inputs, self.session, self.folder
        config, task = inputs.blueprint.config, inputs.task
        checkpoint, progress = self._begin()
        _announce(inputs, session.workers.ranks)
        with self._models(progress.step) as (policy, handover):
            rlpr = _probability_reward(inputs, policy, checkpoint)
            source, guard = _source(inputs, handover, self.graders, rlpr), Guard(config)
            parts = Parts(progress=progress, policy=policy, source=source, guard=guard, handover=handover)
            saver = self._saver(parts, rlpr)
            if checkpoint:
                saver.restore(checkpoint)
            else:
                inherit(policy)
            evaluator = Evaluator(handover.engine, task, self.graders) if handover and task and task.held_out else None
            keeper = Keeper(config, parts, session.workers, folder, saver, session.signals)
            reporter = Reporter(config, folder, session.display, task.tokenizer if task else None, listener)
            with reporter.running(), session.signals:
                Loop(config, parts, evaluator, keeper, reporter, performance).run()

    def _begin(self) -> tuple[Checkpoint | None, Progress]:
        folder, blueprint, progress = self.folder, self.inputs.blueprint, Progress()
        checkpoint = find_checkpoint(folder, blueprint.config, self.fingerprints, self.session.workers)
        if checkpoint:
            progress.restore(checkpoint.parts.pop("progress"))
        folder.begin_after(progress.step, reported=not progress.unreported)
        if blueprint.config.model.upcycle and not (checkpoint and folder.upcycled_model.exists()):
            folder.clear_upcycled_model()
            write_upcycled(self.inputs.original, blueprint.model, blueprint.config.trainer.seed)
        return checkpoint, progress

    @contextmanager
    def _models(self, step: int) -> Iterator[tuple[Policy, Handover | None]]:
        blueprint, session = self.inputs.blueprint, self.session
        config = blueprint.config
        if not self.inputs.task or (config.is_supervised and not config.data.eval):
            yield Policy(blueprint, session.workers), None
            return
        session.display.show_phase("engines")
        with policy_and_engine(blueprint, session.workers, self.folder, step) as (policy, engine):
            restarts = config.rollout.max_restarts
            yield policy, Handover(policy, engine, session.signals.check, restarts, blueprint.offload)

    def _saver(self, parts: Parts, rlpr: ProbabilityReward | None) -> Saver:
        blueprint = self.inputs.blueprint

        def also_keep(steps: list[int]) -> list[int]:
            epochs = filter(parts.source.ends_epoch, steps if blueprint.config.sft.keep_epochs else [])
            return [*parts.guard.refuges(steps), *epochs]

        stateful = parts.stateful() | ({"rlpr": rlpr} if rlpr else {})
        return Saver(blueprint, self.session.workers, self.folder, self.fingerprints, stateful, also_keep)


def _probability_reward(inputs: Inputs, policy: Policy, checkpoint: Checkpoint | None) -> ProbabilityReward | None:
    """Call it before the actor's weights are restored."""
    if not (task := inputs.task) or "rlpr" not in task.graders:
        return None
    positions = inputs.blueprint.model.architecture.max_positions
    reward = ProbabilityReward(task.config.reward, task.tokenizer, policy.log_probs, positions)
    if checkpoint and "rlpr" in checkpoint.parts:
        reward.restore(checkpoint.parts.pop("rlpr"))
    reward.measure_baselines(task.train, task.train.keys())
    return reward


def _source(inputs: Inputs, handover: Handover | None, graders: Graders, rlpr: ProbabilityReward | None) -> Source:
    config, task = inputs.blueprint.config, inputs.task
    if inputs.replay:
        return Replayed(inputs.replay, config)
    if task and config.is_supervised:
        return Supervised(task, config)
    assert task and handover
    director = Director(task, graders, task.stream().problem, handover.check_for_stop)
    pool = Pool(director.around(handover.engine), task.train_sampling, config.trainer.seed, config.rollout.group_size)
    grading = Grading(director, Rubric(config))
    if rlpr:
        grading.measure = lambda responses: handover.lend(lambda: rlpr.measure(responses), pool.pause)
    return (FirstToFinish if config.rollout.mode == "partial" else InDrawOrder)(pool, grading, config)


def _announce(inputs: Inputs, ranks: int) -> None:
    blueprint, task = inputs.blueprint, inputs.task
    config, experts = blueprint.config, blueprint.model.architecture.experts
    millions = sum(stored.size for stored in blueprint.model.table.values()) / 1e6
    kind = f"{experts.count} experts, top {experts.top_k}" if experts else "dense"
    _log.info(
        "Model: %s%s, %.0fM parameters, %s", config.model.path, " upcycled" * bool(config.model.upcycle), millions, kind
    )
    place = "CUDA" if blueprint.hardware.on_gpu else f"CPU, {blueprint.hardware.threads} threads"
    dtype, backend = blueprint.dtype_name, "te" if blueprint.use_te else "torch"
    sharing = "on" if blueprint.packing.share_prompts else "off"
    _log.info("Ranks: %d on %s, %s, %s backend, prompt sharing %s", ranks, place, dtype, backend, sharing)
    if (rollout := config.rollout).engine == "sglang" and (config.data.eval or not config.is_supervised):
        servers = f"{len(rollout.urls)} attached" if rollout.urls else f"{rollout.engines} {rollout.placement}"
        servers += ", with offload" * blueprint.offload
        _log.info("SGLang engines: %s, weight sync by %s", servers, blueprint.sync_route)
    if task:
        _log.info("Prompts: %d to train on, %d held out", len(task.train), len(task.held_out))
    _log.info("Training with %s into %s", config.algorithm.name.upper(), config.trainer.output_dir)
    for doubt in doubts(config):
        _log.warning(doubt)
