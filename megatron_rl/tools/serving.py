"""Puts a run's model, or any other, behind the OpenAI-compatible endpoint."""

import asyncio
import logging
import queue
import secrets
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config, load_config
from megatron_rl.config.loading import load_for_evaluation
from megatron_rl.config.text import Tree
from megatron_rl.data.problems import Problem
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.environments.chat_api import ApiError, ChatRequest, Choice, assistant_message
from megatron_rl.environments.chat_model import ChatModel, nth_seed
from megatron_rl.environments.endpoint import Answer, Endpoint
from megatron_rl.experience.task import stop_conditions
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.build import Session
from megatron_rl.trainer.evaluation.sampler import as_model_folder, stored_engine, without_adapter
from megatron_rl.trainer.evaluation.standalone import named_checkpoint, starting_model
from megatron_rl.trainer.job import with_workers
from megatron_rl.trainer.stages import latest_stage
from megatron_rl.utils.errors import ConfigError
from moe.errors import EngineError
from moe.folder import ModelFolder
from moe.opening import is_adapter, open_model
from rollout.background import BackgroundLoop
from rollout.engine import Generation, PollInterrupts, ShowsProgress
from rollout.types import NO_TOKENS, Completion, Ids, Message, Request, Sampling

_log = logging.getLogger(__name__)
_NO_TRAINING: Tree = {"trainer": {"val_only": True}, "data": {"eval": "builtin:arithmetic"}}
"""Makes a config valid without any prompts. They are never read."""
_DEFAULT_TOKENS = 2048
_IDLE_SECONDS = 0.1
_GREEDY_BELOW = 1e-5
_UNCERTAIN_CHARACTERS = 16
"""So much of an unfinished text's end may still turn out to be a tag, or half of a letter."""


def serve(source: str, overrides: Sequence[str], port: int) -> None:
    """Runs until a signal stops it."""
    defaults, checkpoint = _settings_of(source, overrides)
    config = load_config(None, overrides, defaults, _NO_TRAINING)
    with_workers(config, partial(_serve, config, checkpoint or config.model.source, source, port))


def _settings_of(source: str, overrides: Sequence[str]) -> tuple[Tree, Checkpoint | None]:
    """Of a run's config only what shapes a reply is kept, so that a cluster's run is served on one machine."""
    folder = Path(source).expanduser()
    if not folder.is_dir() or (folder / "config.json").is_file() or is_adapter(folder):
        return {"model": {"path": source}, "rollout": {"max_new_tokens": _DEFAULT_TOKENS}}, None
    choice = [each for each in overrides if each.startswith("evaluation.checkpoint=")]
    run = load_for_evaluation(source, ["data.eval=builtin:arithmetic", *choice])
    run = latest_stage(run) if run.stages else run
    final = RunFolder(run).final_model
    has_final = run.evaluation.checkpoint == "latest" and final.is_dir()
    trained = str(final) if has_final else named_checkpoint(run, RunFolder(run))
    model = trained or starting_model(run)
    kept = {
        "model": {"dtype", "fp32_head", "trust_remote_code"},
        "data": {"chat_template", "chat_template_kwargs"},
        "rollout": {"stop", "stop_token_ids", "max_new_tokens"},
    }
    if run.model.starting_adapter and not trained:
        kept["model"] |= {"lora", "upcycle"}
        kept["trainer"] = {"seed"}
    settings = run.model_dump(mode="json", include=kept)
    settings["rollout"]["max_new_tokens"] = max(run.rollout.max_new_tokens, _DEFAULT_TOKENS)
    settings["model"]["path"] = str(model.path) if isinstance(model, Checkpoint) else model
    return settings, model if isinstance(model, Checkpoint) else None


def _serve(config: Config, model: Checkpoint | str, name: str, port: int, session: Session) -> None:
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="megatron-rl-")))
        folder = open_model(as_model_folder(config, model, scratch, cleanup))
        config = without_adapter(config)
        if config.rollout.engine == "sglang":  # There are no ranks to send the weights of a server that reads none.
            config = config.with_values("rollout", sync="disk")
        replies = _Replies(config, folder)
        background = BackgroundLoop("endpoint")
        endpoint = Endpoint(name, without_key=replies.accept)
        cleanup.callback(lambda: background.close(endpoint.stop()))
        try:
            background.start(endpoint.start(port)).result()  # Before the weights, which may take minutes to load.
        except OSError as error:
            raise ConfigError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port") from None
        workers = session.workers
        engine = stored_engine(
            resolve_run_spec(config, folder, workers.hardware()[0], workers.ranks), workers, scratch, cleanup
        )
        generation = engine.start(replies.sampling)
        cleanup.callback(generation.pause)
        with session.signals:
            _log.info("Serving %s at %s", name, endpoint.base_url)
            replies.generate(generation, session.signals.check)


@dataclass(eq=False)
class _Pending:
    """One choice of a request. The engine's thread writes it, and the endpoint's reads it."""

    request: Request
    streams: bool
    done: Future[Completion] = field(default_factory=Future)
    so_far: Ids = field(default_factory=lambda: NO_TOKENS.ids)


class _Replies:
    """Takes requests in the endpoint's thread, and generates their replies in the caller's."""

    def __init__(self, config: Config, model: ModelFolder) -> None:
        tokenizer = Tokenizer.of(model, config, may_call_tools=True)
        self._model = ChatModel(tokenizer, model.architecture.vocab_size)
        self._positions = model.architecture.max_positions
        self._waiting = queue.SimpleQueue[_Pending]()
        rollout = config.rollout
        stops, strings = stop_conditions(rollout, tokenizer, model.architecture.vocab_size)
        self.sampling = Sampling(
            rollout.max_new_tokens, rollout.temperature, stops, rollout.top_p, rollout.top_k, stop_strings=strings
        )

    def accept(self, request: ChatRequest) -> Answer:
        problem = self._model.problem_of(request, {})
        ids = self._model.encode(problem, self._positions - 1, "with one token of reply")
        sampling = self._sampling_for(request, room=self._positions - len(ids))
        seed = secrets.randbits(64) if request.seed is None else request.seed
        # Until a turn ends, nobody can tell whether its text is a tool call.
        streams = bool(request.stream) and not request.may_call_tools
        choices = [
            _Pending(Request(ids, nth_seed(seed, number), sampling=sampling), streams)
            for number in range(request.n or 1)
        ]
        for choice in choices:
            self._waiting.put(choice)
        so_far = partial(self._so_far, request, problem, choices) if streams else None
        return Answer(ids, asyncio.create_task(self._answer(request, problem, choices)), so_far)

    def generate(self, generation: Generation, poll_interrupts: PollInterrupts) -> None:
        running: dict[Request, _Pending] = {}
        while True:
            poll_interrupts()
            with suppress(queue.Empty):
                while True:
                    self._start(self._waiting.get(block=not running, timeout=_IDLE_SECONDS), generation, running)
            for request, completion in generation.poll() if running else []:
                running.pop(request).done.set_result(completion)
            if isinstance(generation, ShowsProgress) and any(each.streams for each in running.values()):
                for request, completion in generation.unfinished():
                    running[request].so_far = completion.ids

    def _start(self, pending: _Pending, generation: Generation, running: dict[Request, _Pending]) -> None:
        if pending.done.set_running_or_notify_cancel():
            try:
                generation.add([pending.request])
                running[pending.request] = pending
            except EngineError as error:  # A server's own limit on the length may be below the model's.
                pending.done.set_exception(ApiError(str(error)))

    def _sampling_for(self, request: ChatRequest, room: int) -> Sampling:
        usual = self.sampling
        temperature = usual.temperature if request.temperature is None else request.temperature
        top_k = usual.top_k if request.top_k is None else request.top_k
        sampling = replace(
            usual,
            max_new_tokens=min(request.token_limit or usual.max_new_tokens, room),
            temperature=0.0 if temperature < _GREEDY_BELOW or top_k == 1 else temperature,
            top_p=request.top_p or usual.top_p,
            top_k=top_k if top_k and top_k > 1 else None,
        )
        return self._model.with_stops(sampling, request)

    async def _answer(self, request: ChatRequest, problem: Problem, choices: list[_Pending]) -> list[Choice]:
        answers: list[Choice] = []
        for choice in choices:
            completion = await asyncio.wrap_future(choice.done)
            reply = self._model.read_reply(request, problem, choice.request.prompt_ids, completion.ids)
            turn = len(problem.messages) + len(answers)
            answers.append(self._model.choice(request, reply, completion, turn))
        return answers

    def _so_far(self, request: ChatRequest, problem: Problem, choices: list[_Pending]) -> list[Message]:
        held_back = _UNCERTAIN_CHARACTERS + max(map(len, request.stop), default=0)
        replies = [self._model.read_reply(request, problem, each.request.prompt_ids, each.so_far) for each in choices]
        return [
            assistant_message(
                reply._replace(
                    content=reply.content[:-held_back].rstrip(),
                    reasoning=reply.reasoning if reply.content else reply.reasoning[:-held_back].rstrip(),
                ),
                turn=0,
            )
            for reply in replies
        ]
