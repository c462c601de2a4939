"""Builds one run, or one stage, from its config, and trains it to its end."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from megatron_rl.checkpoints.state import DamagedError, Stateful
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config
from megatron_rl.experience.generated import OrderedRollouts, PartialRollouts
from megatron_rl.experience.grading import Grading, check_rows
from megatron_rl.experience.manager import ReplayedRollouts, RolloutManager
from megatron_rl.experience.rollout_functions import RolloutFunction, RolloutRunner, open_rollout_function
from megatron_rl.experience.supervised import Demonstrations
from megatron_rl.experience.task import Task
from megatron_rl.policy.policy import Policy
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.rewards.graders import Graders
from megatron_rl.rewards.probability import ProbabilityReward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.health import config_warnings
from megatron_rl.tracking.records import Listener
from megatron_rl.tracking.reporter import Reporter, check_trackers
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.branch import copy_folder, write_copy
from megatron_rl.trainer.checkpoint_writer import CheckpointWriter
from megatron_rl.trainer.checkpointer import Checkpointer
from megatron_rl.trainer.engines import policy_and_engine
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from megatron_rl.trainer.evaluation.pairs import PairEvaluator
from megatron_rl.trainer.guard import CollapseGuard
from megatron_rl.trainer.inputs import Inputs, open_inputs
from megatron_rl.trainer.loop import Loop
from megatron_rl.trainer.metrics import step_metrics
from megatron_rl.trainer.progress import Progress
from megatron_rl.trainer.recovery import Recovery
from megatron_rl.trainer.resume import find_checkpoint, has_other_data, is_finished, samples_differently
from megatron_rl.trainer.teachers import check_served_teachers
from megatron_rl.trainer.timer import StepTimer
from megatron_rl.utils.errors import ConfigError
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.group import WorkerGroup
from megatron_rl.workers.servers import place_servers
from megatron_rl.workers.start import start_graders
from moe.opening import open_model
from rollout.buffer import RolloutBuffer
from rollout.engine import NoEngine

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """What the runs of one job share."""

    workers: WorkerGroup
    display: Display
    signals: StopSignals


def train_run(
    config: Config, session: Session, listener: Listener, inherit: Callable[[Policy], None] = lambda _: None
) -> None:
    """`listener` gets each step's metrics. `inherit` is called if the run has no checkpoint of its own."""
    folder = RunFolder(config)
    if is_finished(folder, config):
        length_key = "sft.epochs" if config.sft.epochs else "trainer.steps"
        _log.info("This run has already finished. Its model is in %s", folder.final_model)
        _log.info("To go on, raise %s. To run it again, add trainer.output_dir=ANOTHER_FOLDER", length_key)
        return
    inputs = checked_inputs(config, session.workers)
    config = inputs.run_spec.config  # With sft.epochs, the steps are known only now.
    folder = RunFolder(config)
    session.display.begin(config.trainer.steps)
    with ExitStack() as cleanup:
        graders = cleanup.enter_context(start_graders(config, inputs.task.graders if inputs.task else ()))
        if inputs.task:
            check_rows(inputs.task, graders)
        rollout_function = cleanup.enter_context(open_rollout_function(inputs.task, graders))
        session.display.show_phase("weights")
        # This downloads and checks the tensors while the other ranks get heartbeats.
        fingerprints = inputs.fingerprints(session.workers.find_damage)
        cleanup.enter_context(folder)
        if is_finished(folder, config):  # Another run may have had the folder in the meantime.
            return
        build = partial(
            _build_loop, inputs, session, folder, graders, rollout_function, fingerprints, listener, inherit
        )
        loop = _from_whole_checkpoint(build, session.workers, cleanup)
        with loop.reporter.running(), session.signals:
            loop.run()


def checked_inputs(config: Config, workers: WorkerGroup) -> Inputs:
    """All that can be refused is refused here, before the run folder is touched."""
    check_trackers(config)
    inputs = open_inputs(config, workers.hardware()[0], workers.ranks)
    place_servers(config.rollout, workers.host_infos(), workers.ranks)
    highest = max(config.trainer.profile_ranks, default=0)
    if highest >= workers.ranks:
        raise ConfigError(f"trainer.profile_ranks has {highest}, but the last rank is {workers.ranks - 1}")
    workers.check_with_megatron(inputs.run_spec)
    check_served_teachers(config, inputs.original)
    return inputs


def _from_whole_checkpoint(build: Callable[[ExitStack, bool], Loop], workers: WorkerGroup, cleanup: ExitStack) -> Loop:
    """The newest checkpoint is verified as it loads, so it is read once. Only damage costs a second start."""
    first_start = cleanup.enter_context(ExitStack())
    try:
        return build(first_start, False)
    except DamagedError as error:
        _log.info("Loading the checkpoint showed that %s. Looking for the newest whole one.", error)
    first_start.close()
    workers.stop_servers()
    workers.stop_actors()
    return build(cleanup, True)


def _build_loop(
    inputs: Inputs,
    session: Session,
    folder: RunFolder,
    graders: Graders,
    rollout_function: RolloutFunction,
    fingerprints: dict[str, str],
    listener: Listener,
    inherit: Callable[[Policy], None],
    cleanup: ExitStack,
    verify_first: bool,
) -> Loop:
    """Start the actors and the engine, and restore the newest checkpoint if there is one."""
    run_spec = inputs.run_spec
    config = run_spec.config
    task = inputs.task
    workers = session.workers
    progress = Progress(partial(step_metrics, run_spec, workers.ranks))
    checkpoint = find_checkpoint(folder, config, fingerprints, workers, verify_first)
    if checkpoint:
        progress.restore(checkpoint.parts.pop("progress"))
    else:
        folder.begin_after(0, reported=False)
    run_spec = _write_starting_model(inputs, workers, resumes=checkpoint is not None)
    _announce(inputs, workers.ranks)

    weight_sync = _start_models(run_spec, _generates(inputs), session, folder, progress.step, cleanup)
    policy = cleanup.enter_context(closing(weight_sync.policy))
    rlpr = _probability_reward(inputs, policy, checkpoint)
    rollouts = _rollout_manager(inputs, weight_sync, graders, rollout_function, rlpr, cleanup)
    guard = CollapseGuard(config.guard, config.algorithm.updates_per_rollout, config.algorithm.trains_on_pairs)

    parts: dict[str, Stateful] = {"progress": progress, "policy": policy, "source": rollouts, "guard": guard}
    if rlpr:
        parts["rlpr"] = rlpr
    writer = CheckpointWriter(run_spec, policy, folder, fingerprints, parts)
    if checkpoint:
        with workers.verifying(checkpoint):
            writer.restore(checkpoint)
        folder.begin_after(progress.step, reported=not progress.unfinished)  # Only now is the step certain.
        graders.have_worked = progress.step > 0
        _adapt_to_changes(checkpoint, config, fingerprints, rollouts, guard)
    else:
        inherit(policy)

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
        policy=policy,
        weight_sync=weight_sync,
        guard=guard,
        evaluator=_evaluator(task, weight_sync, graders, rollout_function) if task and task.held_out else None,
        checkpointer=checkpointer,
        recovery=recovery,
        reporter=Reporter(config, folder, session.display, task.tokenizer if task else None, listener),
        syncs_every_step=run_spec.has_engine and not config.is_supervised,
        timer=StepTimer(config.trainer, workers, weight_sync.engine, folder.traces, session.display.show_phase),
    )


def _write_starting_model(inputs: Inputs, workers: WorkerGroup, resumes: bool) -> RunSpec:
    config = inputs.run_spec.config
    if inputs.original.checkpoint:
        write_copy(config, workers)
        inputs = replace(inputs, original=open_model(copy_folder(config)))
    return inputs.write_starting_model(resumes)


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


def _generates(inputs: Inputs) -> bool:
    """Only its rows show that `data.eval` holds preference pairs, which need no engine."""
    return inputs.run_spec.has_engine and not (inputs.task and inputs.task.holds_out_pairs)


def _evaluator(
    task: Task, weight_sync: WeightSync, graders: Graders, rollout_function: RolloutFunction
) -> Evaluator | PairEvaluator:
    if task.holds_out_pairs:
        return PairEvaluator(weight_sync.policy.actors, task)
    return Evaluator(weight_sync.engine, task, graders, rollout_function)


def _start_models(
    run_spec: RunSpec, generates: bool, session: Session, folder: RunFolder, step: int, cleanup: ExitStack
) -> WeightSync:
    if not generates:
        return WeightSync(Policy(run_spec, session.workers), NoEngine())
    session.display.show_phase("engines")
    policy, engine = cleanup.enter_context(policy_and_engine(run_spec, session.workers, folder, step))
    return WeightSync(policy, engine, run_spec.offload, run_spec.config.rollout.max_restarts, session.signals.check)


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


def _rollout_manager(
    inputs: Inputs,
    weight_sync: WeightSync,
    graders: Graders,
    rollout_function: RolloutFunction,
    rlpr: ProbabilityReward | None,
    cleanup: ExitStack,
) -> RolloutManager:
    config = inputs.run_spec.config
    if inputs.replay:
        return ReplayedRollouts(inputs.replay, config.algorithm)
    task = inputs.task
    assert task
    if config.is_supervised:
        return Demonstrations(task, config.algorithm, config.sft)
    runner = RolloutRunner(task, rollout_function, held_out=False)
    sampler = cleanup.enter_context(closing(runner.sampler(weight_sync.engine)))
    buffer = RolloutBuffer(sampler, task.train_sampling, config.trainer.seed, config.rollout.group_size)
    grading = Grading(task, runner, graders, Rubric(config))
    if rlpr:
        grading.measure = lambda responses: weight_sync.during_rollout(partial(rlpr.measure, responses), buffer.pause)
    manager = PartialRollouts if config.rollout.mode == "partial" else OrderedRollouts
    return manager(buffer, grading, config.rollout, config.algorithm, config.trainer.steps, config.trained_group_size)


def _announce(inputs: Inputs, ranks: int) -> None:
    run_spec = inputs.run_spec
    config = run_spec.config
    rollout = config.rollout
    name = f"{config.model.source} upcycled" if inputs.upcycles else config.model.source
    millions = sum(stored.size for stored in run_spec.model.table.values()) / 1e6
    experts = run_spec.model.architecture.experts
    kind = f"{experts.count} experts, top {experts.top_k}" if experts else "dense"
    _log.info("Model: %s, %.0fM parameters, %s", name, millions, kind)
    for teacher in config.teacher:
        _log.info(
            "Teacher: %s%s", teacher.url or teacher.path, "" if teacher.match == "*" else f", for {teacher.match}"
        )
    place = "CUDA" if run_spec.hardware.on_gpu else f"CPU, {run_spec.hardware.threads} threads"
    backend = "te" if run_spec.use_te else "torch"
    sharing = "on" if run_spec.packing.share_prompts else "off"
    if run_spec.packing.share_prompts and (saving := run_spec.packing.least_saving):
        sharing += f" where it saves {saving / (1 + saving):.1%} of the tokens"
    _log.info("Ranks: %d on %s, %s, %s backend, prompt sharing %s", ranks, place, run_spec.dtype_name, backend, sharing)
    if rollout.engine == "sglang" and _generates(inputs):
        servers = f"{len(rollout.urls)} attached" if rollout.urls else f"{rollout.engines} {rollout.placement}"
        if run_spec.offload:
            servers += ", with offload"
        _log.info("SGLang engines: %s, weight sync by %s", servers, run_spec.sync_transport)
    if inputs.task:
        rows = "Pairs" if config.algorithm.trains_on_pairs else "Prompts"
        _log.info("%s: %d to train on, %d held out", rows, len(inputs.task.train), len(inputs.task.held_out))
    _log.info("Training with %s into %s", config.algorithm.name.upper(), config.trainer.output_dir)
    for warning in config_warnings(config):
        _log.warning(warning)
