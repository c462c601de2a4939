"""Assembles one run, or one stage, and takes it to its end."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from megatron_rl.checkpoints.resume import find_checkpoint, is_finished
from megatron_rl.checkpoints.saver import Saver
from megatron_rl.checkpoints.state import Stateful
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.collapse import Guard
from megatron_rl.collection.generated import FirstToFinish, InDrawOrder
from megatron_rl.collection.grading import Grading
from megatron_rl.collection.source import Replayed, Source
from megatron_rl.collection.supervised import Supervised
from megatron_rl.config import Config
from megatron_rl.engines import embedded_engine
from megatron_rl.environments.director import Director
from megatron_rl.evaluation.evaluator import Evaluator
from megatron_rl.handover import Handover
from megatron_rl.inputs import Inputs, open_inputs
from megatron_rl.keeper import Keeper, Progress
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.launch.servers import open_sglang, place_servers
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
from megatron_rl.tracking.reporter import Reporter
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.wandb_log import WandbLog, wandb_is_on
from moe.upcycle import write_upcycled
from rollout.engine import Engine
from rollout.pool import Pool

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineage:
    """A stage's ties to its pipeline."""

    inherit: Callable[[Policy], None] = lambda _: None
    """Called when the run has no checkpoint of its own."""
    echo: Callable[[Mapping[str, float]], None] = lambda _: None


def drive(config: Config, workers: WorkerGroup, display: Display, signals: StopSignals, lineage: Lineage) -> None:
    folder = RunFolder(config)
    if is_finished(folder, config):
        length_key = "sft.epochs" if config.sft.epochs else "trainer.steps"
        _log.info("This run has already finished. Its model is in %s", folder.final_model)
        _log.info("To go on, raise %s. To run it again, add trainer.output_dir=ANOTHER_FOLDER", length_key)
        return
    wandb_is_on(config)  # Refuses a bad setting before the data is read.
    inputs = open_inputs(config, workers.on_ranks("hardware")[0], workers.ranks)
    blueprint, task, config = inputs.blueprint, inputs.task, inputs.blueprint.config
    folder, wandb = RunFolder(config), WandbLog(config)
    display.begin(config.trainer.steps)
    place_servers(config.rollout, workers.on_hosts("site"), workers.ranks)  # Refuses what does not fit.
    performance = Performance(blueprint, workers, folder.traces)
    workers.on_ranks("check_with_megatron", blueprint)
    with ExitStack() as cleanup:
        graders = cleanup.enter_context(start_graders(config, task.graders if task else ()))
        display.show_phase("weights")
        fingerprints = inputs.fingerprints()  # Downloads and checks the tensors while the other ranks get heartbeats.
        cleanup.enter_context(folder)
        if is_finished(folder, config):  # Another run had the folder in the meantime.
            return
        checkpoint, progress = find_checkpoint(folder, config, fingerprints, workers), Progress()
        if checkpoint:
            progress.restore(checkpoint.parts["progress"])
        folder.begin_after(progress.step, reported=not progress.unreported)
        if config.model.upcycle and not (checkpoint and folder.upcycled_model.exists()):
            folder.clear_upcycled_model()
            write_upcycled(inputs.original, blueprint.model, config.trainer.seed)
        _announce(inputs, workers.ranks)
        guard = Guard(config)
        policy, engine = _start_models(inputs, workers, folder, display, cleanup, progress.step)
        restarts = config.rollout.max_restarts
        handover = Handover(policy, engine, signals.check, restarts, blueprint.offload) if engine else None
        rlpr = _probability_reward(inputs, policy, checkpoint)
        source = _source(inputs, handover, graders, rlpr)
        evaluator = Evaluator(engine, task, graders) if engine and task and task.held_out else None
        parts: dict[str, Stateful] = {"progress": progress, "policy": policy, "source": source, "guard": guard}

        def also_keep(steps: list[int]) -> list[int]:
            return [*guard.refuges(steps), *filter(source.ends_epoch, steps if config.sft.keep_epochs else [])]

        saver = Saver(blueprint, workers, folder, fingerprints, parts | ({"rlpr": rlpr} if rlpr else {}), also_keep)
        if checkpoint:
            saver.restore(checkpoint)
        else:
            lineage.inherit(policy)
        cleanup.enter_context(wandb.running(task.tokenizer if task else None, folder.records.rows("metrics")))
        shared: dict[str, Any] = {"config": config, "handover": handover, **parts}
        keeper = Keeper(workers=workers, folder=folder, saver=saver, signals=signals, **shared)
        reporter = Reporter(config, folder, display, wandb, lineage.echo)
        with signals:
            Loop(evaluator=evaluator, keeper=keeper, reporter=reporter, performance=performance, **shared).run()


def _start_models(
    inputs: Inputs, workers: WorkerGroup, folder: RunFolder, display: Display, cleanup: ExitStack, step: int
) -> tuple[Policy, Engine | None]:
    blueprint = inputs.blueprint
    if blueprint.config.is_supervised and not blueprint.config.data.eval:
        return Policy(blueprint, workers), None
    if blueprint.config.rollout.engine != "sglang":
        return Policy(blueprint, workers), embedded_engine(blueprint) if inputs.task else None
    display.show_phase("engines")
    # Before the trainer: a server sizes its cache by the memory that is free when it starts.
    engine = cleanup.enter_context(closing(open_sglang(blueprint, workers, folder.logs, folder.weight_sync, step)))
    if blueprint.offload:
        engine.release_memory()
    return Policy(blueprint, workers), engine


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
