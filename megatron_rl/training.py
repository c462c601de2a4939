"""Assembles a run. Everything that can be refused is checked before any weight is read."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from megatron_rl.blueprint import Blueprint, draw_blueprint
from megatron_rl.config import Config
from megatron_rl.data.problems import Problem, read_problems
from megatron_rl.data.prompts import Prompt, PromptStream, fit_prompts
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.errors import ConfigError
from megatron_rl.evaluation import Evaluator
from megatron_rl.launch.group import InProcess, WorkerGroup
from megatron_rl.launch.torchrun import TorchrunGroup, serve
from megatron_rl.launch.worker import Worker
from megatron_rl.loop import Loop, SampleSource
from megatron_rl.policy import Policy
from megatron_rl.rewards.grader import Grader
from megatron_rl.sampling import Collector, Sampler
from megatron_rl.tracking.display import Display
from megatron_rl.tracking.run_folder import RunFolder
from moe.folder import ModelFolder, open_model
from moe.reader import WeightReader
from moe.upcycle import plan_upcycling, write_upcycled
from rollout.embedded import EmbeddedEngine
from rollout.replay import ReplayEngine
from rollout.types import Engine, Sampling

_log = logging.getLogger(__name__)


def train(config: Config) -> None:
    """Run this process's part of the job. Under torchrun, every rank calls it."""
    worker = Worker(config)
    if worker.rank > 0:
        serve(worker)
        return
    group: WorkerGroup = TorchrunGroup(worker) if worker.ranks > 1 else InProcess(worker)
    with closing(group), Display(config.trainer.steps) as display:
        _drive(config, group, display)


def _drive(config: Config, workers: WorkerGroup, display: Display) -> None:
    folder = RunFolder(config)
    if folder.is_finished():
        _log.info("This run has already finished. Its model is in %s", folder.final_model)
        _log.info("To run it again, add trainer.output_dir=ANOTHER_FOLDER")
        return
    folder.require_unused()
    original = model = open_model(config.model.path)
    if config.model.upcycle:
        model = plan_upcycling(original, folder.upcycled_model, **dict(config.model.upcycle))
    blueprint = draw_blueprint(config, model, workers.local.device, workers.local.ranks)
    replay_path, steps = config.rollout.replay_path, config.trainer.steps
    replay = ReplayEngine(replay_path, model.architecture, steps) if replay_path else None
    task = _load_task(config, original) if config.data.eval or not replay else None
    display.show_phase("weights")
    WeightReader(original)  # Downloads and checks the tensors while the other ranks get heartbeats.
    with folder:
        if config.model.upcycle:
            folder.clear_upcycled_model()
            write_upcycled(original, model, config.trainer.seed)
        _announce(blueprint, workers.local, task)
        policy = Policy(blueprint, workers)
        source: SampleSource | None = replay
        engine = evaluator = None
        if task:
            device, max_batch = workers.local.device, config.rollout.max_batch
            engine = EmbeddedEngine(model.architecture, model.table, device, blueprint.dtype, max_batch)
            collector, evaluator = _samplers(config, task, engine)
            source = replay or collector
        assert source is not None
        Loop(
            config=config,
            policy=policy,
            source=source,
            engine=engine,
            evaluator=evaluator,
            folder=folder,
            display=display,
        ).run()


@dataclass(frozen=True)
class _Task:
    tokenizer: Tokenizer
    grader: Grader
    train: list[Prompt]
    held_out: list[Prompt]
    train_sampling: Sampling
    held_out_sampling: Sampling


def _load_task(config: Config, model: ModelFolder) -> _Task:
    data, rollout, evaluation = config.data, config.rollout, config.evaluation
    train_problems = read_problems([] if rollout.engine == "replay" else data.train, data)
    held_out_problems = read_problems(data.eval, data)[: evaluation.max_prompts]
    grader = Grader(config.reward)
    grader.check([*train_problems, *held_out_problems])
    tokenizer = Tokenizer(model, data.chat_template, config.model.trust_remote_code)
    stops = tokenizer.stop_token_ids if rollout.stop_token_ids is None else frozenset(rollout.stop_token_ids)
    if (largest := max(rollout.stop_token_ids or [0])) >= (vocabulary := model.architecture.vocab_size):
        raise ConfigError(f"rollout.stop_token_ids has {largest}, outside the model's vocabulary of {vocabulary}")
    training = Sampling(rollout.max_new_tokens, rollout.temperature, stops)
    held_out = Sampling(evaluation.max_new_tokens or rollout.max_new_tokens, evaluation.temperature, stops)

    def fit(problems: Sequence[Problem], sampling: Sampling) -> list[Prompt]:
        return fit_prompts(problems, tokenizer, model.architecture, sampling.max_new_tokens, data.max_prompt_tokens)

    return _Task(tokenizer, grader, fit(train_problems, training), fit(held_out_problems, held_out), training, held_out)


def _samplers(config: Config, task: _Task, engine: Engine) -> tuple[Collector, Evaluator | None]:
    seed = config.trainer.seed
    sampler = Sampler(engine, task.tokenizer, task.grader, task.train_sampling, seed)
    collector = Collector(sampler, PromptStream(task.train, seed, config.data.shuffle), config)
    evaluator = Evaluator(replace(sampler, sampling=task.held_out_sampling), task.held_out) if task.held_out else None
    return collector, evaluator


def _announce(blueprint: Blueprint, worker: Worker, task: _Task | None) -> None:
    config, experts = blueprint.config, blueprint.model.architecture.experts
    millions = sum(stored.size for stored in blueprint.model.table.values()) / 1e6
    kind = f"{experts.count} experts, top {experts.top_k}" if experts else "dense"
    _log.info(
        "Model: %s%s, %.0fM parameters, %s", config.model.path, " upcycled" * bool(config.model.upcycle), millions, kind
    )
    place = "CUDA" if worker.device.type == "cuda" else f"CPU, {worker.node_threads} threads"
    dtype, backend = str(blueprint.dtype).removeprefix("torch."), "te" if blueprint.use_te else "torch"
    sharing = "on" if blueprint.packing.share_prompts else "off"
    _log.info("Ranks: %d on %s, %s, %s backend, prompt sharing %s", worker.ranks, place, dtype, backend, sharing)
    if task:
        _log.info("Prompts: %d to train on, %d held out", len(task.train), len(task.held_out))
    _log.info("Training with %s into %s", config.algorithm.name.upper(), config.trainer.output_dir)
