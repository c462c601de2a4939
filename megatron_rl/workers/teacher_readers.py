"""Processes beside the driver ask a served teacher for log-probs, and return them as arrays.

They do so under Ray too. A teacher has one address, so an actor beside it would parse a whole step on one core.
This module imports no torch, so that its processes start quickly.
"""

import asyncio
import os
import sys
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from megatron_rl.config.teacher import TeacherConfig
from megatron_rl.rewards.service import PermanentError, Service
from megatron_rl.utils.errors import GraderError
from megatron_rl.workers.reader_pool import ReaderLostError, ReaderPool, serve
from rollout.background import BackgroundLoop
from rollout.types import Floats, Ids

_FIRST_PAUSE = 1.0
_HIGHEST_LOGPROB = 0.01  # Rounding may take a certain token's a little above 0.
_ADVICE = {401: "put its key in TEACHER_API_KEY", 404: "teacher.url must be the address of an SGLang server"}

type _Call = tuple[Ids, int]


def teacher_address(config: TeacherConfig) -> str:
    return str(config.url).removesuffix("/v1").removesuffix("/generate")


def teacher_service(config: TeacherConfig) -> Service:
    key = os.environ.get("TEACHER_API_KEY", "").strip()
    return Service(teacher_address(config), key, config, "teacher", _FIRST_PAUSE, advice=_ADVICE)


async def request_scores(service: Service, tokens: Ids, start: int) -> Floats:
    """The teacher's log-probs of the tokens after `tokens[start]`. The reply is parsed in this process."""
    body = {
        "input_ids": tokens.tolist(),
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        "logprob_start_len": start,
    }
    return await service.ask("/generate", body, partial(_input_logprobs, len(tokens) - start - 1))


def _input_logprobs(expected: int, reply: Any) -> Floats:
    """The ids in the reply cannot be checked, since SGLang labels its vocabulary's last token as 0."""
    entries = reply["meta_info"]["input_token_logprobs"][1:]
    if len(entries) != expected:
        raise PermanentError(f"scored {len(entries)} of {expected} tokens. Is its context_length too short for them?")
    logprobs = np.array([entry[0] for entry in entries], np.float32).reshape(expected)  # A null becomes NaN.
    if not np.isfinite(logprobs).all() or logprobs.max() > _HIGHEST_LOGPROB:
        raise GraderError("gave a log-prob that is positive or not finite")
    return logprobs


class TeacherReaders:
    """Its processes start as they are needed, and end when the event loop that calls it is closed."""

    def __init__(self, config: TeacherConfig) -> None:
        self._pool = ReaderPool[_Call, Floats](__name__, config)
        self._slots = asyncio.Semaphore(config.concurrency)  # The limit is for all the readers together.
        self._places = count()

    async def scores(self, tokens: Ids, start: int) -> Floats:
        """As `request_scores`, in the readers in turn."""
        async with self._slots:
            place = next(self._places)
            try:
                return await self._pool.ask(place, (tokens, start))
            except ReaderLostError:  # It held nothing but requests. A second loss in a row is reported.
                return await self._pool.ask(place, (tokens, start))


class _TeacherReader:
    def __init__(self, config: TeacherConfig) -> None:
        self._service = teacher_service(config)
        self._loop = BackgroundLoop("teacher")

    def start(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        return self._loop.start(coroutine)

    async def read(self, call: _Call) -> Floats | GraderError:
        try:
            return await request_scores(self._service, *call)
        except GraderError as error:
            return error
        except Exception as error:  # Not every library's errors can be pickled.
            return GraderError(self._service.without_secrets(f"gave a reply that cannot be read: {error!r}"))


if __name__ == "__main__":
    serve(int(sys.argv[1]), _TeacherReader)
