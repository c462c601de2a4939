"""Generation on SGLang servers: one request for each sample."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe.errors import EngineError
from rollout.sglang.client import Client, Server
from rollout.sglang.dispatch import Dispatcher
from rollout.types import NOT_FINITE, Completion, Request, Sampling


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    prompt_tokens: int
    total_tokens: int

    def check(self, request: Request, sampling: Sampling) -> None:
        """An id outside the vocabulary kills the server, and too long a request is cut short without a word."""
        ids, new = request.prompt_ids, sampling.max_new_tokens
        if not len(ids) or ids.min() < 0 or max([int(ids.max()), *sampling.stop_token_ids]) >= self.vocabulary:
            raise EngineError(f"a prompt is empty, or a token id is outside the vocabulary of {self.vocabulary}")
        if len(ids) > self.prompt_tokens or len(ids) + new > self.total_tokens:
            raise EngineError(
                f"{len(ids)} prompt tokens and {new} new ones are more than the {self.total_tokens} that SGLang takes. "
                "Lower max_new_tokens, or raise the server's context_length, max_total_tokens or mem_fraction_static"
            )


async def generate_all(
    client: Client, requests: Sequence[Request], sampling: Sampling, limit: int, version: str
) -> list[Completion]:
    """`limit` bounds each server's requests in flight. `version` names the weights that replies must come from."""
    dispatcher = Dispatcher([request.prompt_ids.tobytes() for request in requests], len(client.servers), limit)
    completions: dict[int, Completion] = {}

    async def run(server: int, index: int) -> None:
        completions[index] = await _complete(client, client.servers[server], requests[index], sampling, version)
        dispatcher.finish(server)
        start_more()

    def start_more() -> None:
        for server, index in dispatcher.assign():
            tasks.create_task(run(server, index))

    try:
        async with asyncio.TaskGroup() as tasks:
            start_more()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [completions[index] for index in range(len(requests))]


async def _complete(client: Client, server: Server, request: Request, sampling: Sampling, version: str) -> Completion:
    ids: list[int] = []
    logprobs: list[float] = []
    # SGLang always stops at the model's own end token. If that is not one of ours, go on from there.
    while len(ids) < sampling.max_new_tokens and not (ids and ids[-1] in sampling.stop_token_ids):
        parameters = {
            "max_new_tokens": sampling.max_new_tokens - len(ids),
            "temperature": sampling.temperature,
            "stop_token_ids": sorted(sampling.stop_token_ids),
            "ignore_eos": not sampling.stop_token_ids,
            "sampling_seed": request.seed >> 1,  # Signed. It counts only under deterministic inference.
        }
        body = {"input_ids": request.prompt_ids.tolist() + ids, "sampling_params": parameters, "return_logprob": True}
        for logprob, token, _ in _tokens(await client.send(server, "/generate", body), server, version):
            ids.append(token)
            logprobs.append(logprob)
    return Completion(np.array(ids, np.int32), np.array(logprobs, np.float32), ids[-1] not in sampling.stop_token_ids)


def _tokens(reply: Any, server: Server, version: str) -> Any:
    info, culprit = reply["meta_info"], f"SGLang at {server.url}"
    reason, tokens = info["finish_reason"], info.get("output_token_logprobs")
    if reason["type"] == "abort" or not tokens:
        raise EngineError(f"{culprit} gave up on a request: {reason.get('message') or reason}")
    if info["weight_version"] != version:
        raise EngineError(f"{culprit} no longer has this run's weights. It restarted, or something else updated it")
    if reason.get("matched") == "NaN happened" or not all(p is not None and math.isfinite(p) for p, _, _ in tokens):
        raise EngineError(NOT_FINITE)
    return tokens
