"""Assembles a run."""

import logging
from contextlib import ExitStack, closing

import torch

from megatron_rl.blueprint import Blueprint
from megatron_rl.collection.generated import FirstToFinish, InDrawOrder
from megatron_rl.collection.source import Replayed, Source
from megatron_rl.config import Config
from megatron_rl.data.prompts import PromptStream
from megatron_rl.evaluation import Evaluator
from megatron_rl.handover import Handover
from megatron_rl.hardware import Hardware, local_device, tune_allocator
from megatron_rl.inputs import Inputs, open_inputs
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.launch.servers import open_sglang, place_servers
from megatron_rl.launch.start import start_workers
from megatron_rl.loop import Loop
from megatron_rl.policy import Policy
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.health import doubts
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.wandb_log import WandbLog
from moe.reader import WeightReader
from moe.upcycle import write_upcycled
from rollout.embedded import Decoder, EmbeddedEngine
from rollout.pool import Pool

_log = logging.getLogger(__name__)


def train(config: Config) -> None:
    """Run this process's part of the job. Under torchrun, every rank calls it."""
    if workers := start_workers(config):
        with closing(workers), Display(config.trainer.steps) as display:
            _drive(config, workers, display)


def _drive(config: Config, workers: WorkerGroup, display: Display) -> None:
    folder = RunFolder(config)
    if folder.is_finished():
        _log.info("This run has already finished. Its model is in %s", folder.final_model)
        _log.info("To run it again, add trainer.output_dir=ANOTHER_FOLDER")
        return
    folder.require_unused()
    wandb = WandbLog(config)
    inputs = open_inputs(config, workers.on_ranks("hardware")[0], workers.ranks)
    blueprint, task = inputs.blueprint, inputs.task
    place_servers(config.rollout, workers.on_hosts("site"), workers.ranks)  # Refuses what does not fit.
    workers.on_ranks("check_with_megatron", blueprint)
    display.show_phase("weights")
    WeightReader(inputs.original)  # Downloads and checks the tensors while the other ranks get heartbeats.
    with folder, ExitStack() as cleanup:
        if config.model.upcycle:
            folder.clear_upcycled_model()
            write_upcycled(inputs.original, blueprint.model, config.trainer.seed)
        _announce(inputs, workers.ranks)
        handover = None
        if config.rollout.engine == "sglang":
            display.show_phase("engines")
            # Before the trainer: a server sizes its cache by the memory that is free when it starts.
            engine = cleanup.enter_context(closing(open_sglang(blueprint, workers, folder.logs, folder.weight_sync)))
            if blueprint.offload:
                engine.release_memory()
            policy = Policy(blueprint, workers)
            handover = Handover(policy, engine, engine.release_memory if blueprint.offload else None)
        else:
            policy = Policy(blueprint, workers)
            handover = Handover(policy, _embedded_engine(blueprint)) if task else None
        Loop(
            config=config,
            policy=policy,
            source=_source(inputs, handover),
            handover=handover,
            evaluator=Evaluator(handover.engine, task, config.trainer.seed)
            if handover and task and task.held_out
            else None,
            folder=folder,
            display=display,
            wandb=cleanup.enter_context(wandb.running(task.tokenizer if task else None)),
        ).run()


def _embedded_engine(blueprint: Blueprint) -> EmbeddedEngine:
    """It runs in the driver, which under Ray may have other hardware than the ranks."""
    device, config, model = local_device(), blueprint.config, blueprint.model
    if device.type == "cpu":
        tune_allocator()
    dtype = Hardware.of(device).dtype(config.model.dtype) if blueprint.dtype == torch.bfloat16 else blueprint.dtype
    decoder = Decoder(model.architecture, device, dtype, blueprint.precision)
    return EmbeddedEngine(decoder, model.table, config.rollout.max_batch)


def _source(inputs: Inputs, handover: Handover | None) -> Source:
    config, task = inputs.blueprint.config, inputs.task
    if inputs.replay:
        return Replayed(inputs.replay, config)
    assert task and handover
    seed, kind = config.trainer.seed, FirstToFinish if config.rollout.mode == "partial" else InDrawOrder
    pool = Pool(handover.engine, task.train_sampling, seed, config.rollout.group_size)
    return kind(pool, PromptStream(task.train, seed, config.data.shuffle), task.grade, config)


def _announce(inputs: Inputs, ranks: int) -> None:
    blueprint, task = inputs.blueprint, inputs.task
    config, experts = blueprint.config, blueprint.model.architecture.experts
    millions = sum(stored.size for stored in blueprint.model.table.values()) / 1e6
    kind = f"{experts.count} experts, top {experts.top_k}" if experts else "dense"
    _log.info(
        "Model: %s%s, %.0fM parameters, %s", config.model.path, " upcycled" * bool(config.model.upcycle), millions, kind
    )
    place = "CUDA" if blueprint.hardware.on_gpu else f"CPU, {blueprint.hardware.threads} threads"
    dtype, backend = str(blueprint.dtype).removeprefix("torch."), "te" if blueprint.use_te else "torch"
    sharing = "on" if blueprint.packing.share_prompts else "off"
    _log.info("Ranks: %d on %s, %s, %s backend, prompt sharing %s", ranks, place, dtype, backend, sharing)
    if (rollout := config.rollout).engine == "sglang":
        servers = f"{len(rollout.urls)} attached" if rollout.urls else f"{rollout.engines} {rollout.placement}"
        servers += ", with offload" * blueprint.offload
        _log.info("SGLang engines: %s, weight sync by %s", servers, blueprint.sync_route)
    if task:
        _log.info("Prompts: %d to train on, %d held out", len(task.train), len(task.held_out))
    _log.info("Training with %s into %s", config.algorithm.name.upper(), config.trainer.output_dir)
    for doubt in doubts(config):
        _log.warning(doubt)
