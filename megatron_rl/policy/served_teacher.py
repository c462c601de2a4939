"""A teacher that an SGLang server runs. It gives the log-probs of the tokens that the policy has sampled."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from megatron_rl.batching.examples import Example
from megatron_rl.config.teacher import TeacherConfig
from megatron_rl.rewards.graders import wait_for
from megatron_rl.rewards.service import Service
from megatron_rl.runtime.teachers import vocabulary_size
from megatron_rl.utils.errors import ConfigError, GraderError, TrainingError
from megatron_rl.utils.progress import report_progress
from megatron_rl.workers.teacher_readers import TeacherReaders, request_scores, teacher_address, teacher_service
from moe.errors import ModelError
from moe.folder import ModelFolder
from moe.opening import open_any_family
from rollout.background import BackgroundLoop
from rollout.engine import PollInterrupts
from rollout.types import Floats


class ServedTeacher:
    def __init__(self, config: TeacherConfig) -> None:
        self._config = config
        self._running: tuple[BackgroundLoop, TeacherReaders] | None = None
        """The reply readers and the loop that calls them, which last from one step to the next."""
        self.model = open_any_family(config.path) if config.path else self._open_served_model()
        """Only its config and its tokenizer are read."""

    def probe(self) -> None:
        """Raises unless the server scores tokens."""
        self._ask_directly(partial(request_scores, tokens=np.zeros(2, np.int32), start=0))

    def log_probs(self, examples: Sequence[Example], poll_interrupts: PollInterrupts = lambda: None) -> list[Floats]:
        """The teacher's log-prob of each example's trained tokens. The reply readers stay until `close`."""
        self._running = self._running or (BackgroundLoop("teacher"), TeacherReaders(self._config))
        loop, readers = self._running
        try:
            return self._wait(loop.start(_score_all(examples, vocabulary_size(self.model), readers)), poll_interrupts)
        except BaseException:
            self.close()  # This drops the requests that are still under way.
            raise

    def close(self) -> None:
        if self._running:
            loop, _ = self._running
            self._running = None
            loop.close()

    def _open_served_model(self) -> ModelFolder:
        source = self._ask_directly(
            lambda service: service.ask("/model_info", None, lambda reply: str(reply["model_path"]))
        )
        try:
            return open_any_family(source)
        except ModelError as error:
            raise ConfigError(
                f"the teacher at {self._config.url} serves {source}, whose tokenizer and config are needed here: "
                f"{error}\nName a copy of them in teacher.path"
            ) from None

    def _ask_directly[T](self, request: Callable[[Service], Coroutine[Any, Any, T]]) -> T:
        """For one small request, which is not worth starting a reader for."""
        service = teacher_service(self._config)
        loop = BackgroundLoop("teacher")
        try:
            return self._wait(loop.start(request(service)))
        finally:
            loop.close(service.close())

    def _wait[T](self, future: Future[T], poll_interrupts: PollInterrupts = lambda: None) -> T:
        try:
            return wait_for(future, poll_interrupts)
        except GraderError as error:
            raise TrainingError(f"the teacher at {teacher_address(self._config)} {error}") from None


async def _score_all(examples: Sequence[Example], vocabulary: int, readers: TeacherReaders) -> list[Floats]:
    scored = 0

    async def score(example: Example) -> Floats:
        nonlocal scored
        logprobs = await _score_example(readers, example, vocabulary)
        scored += 1
        report_progress(scored, len(examples), "responses scored by the teacher")
        return logprobs

    return await asyncio.gather(*map(score, examples))


async def _score_example(readers: TeacherReaders, example: Example, vocabulary: int) -> Floats:
    sample = example.sample
    # An id outside its vocabulary would kill the server, and a policy that pads further may sample one.
    tokens = np.append(sample.prompt_ids, sample.response_ids).clip(max=vocabulary - 1)
    logprobs = np.empty(example.length, np.float32)
    for path, trained, _ in example.sequences():
        start = int(trained[0]) - 1  # The server gives no log-prob for the token at which it starts.
        scores = await readers.scores(tokens[path], start)
        logprobs[example.trained_places.searchsorted(path[trained])] = scores[trained - start - 1]
    return logprobs
