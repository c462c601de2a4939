"""SGLang's /generate: what we ask, and the checks on what it answers."""

import base64
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe.architecture import Architecture
from moe.errors import EngineError
from moe.routing import are_valid_routes, route_dtype
from rollout.engine import NotFiniteError
from rollout.sglang.client import Client, Server, ServerLostError
from rollout.types import NO_TOKENS, AnyRoutes, Completion, Floats, Ids, Request, Routes, Sampling

_TOO_MANY_ZEROS = 64  # With one expert a token, fewer could be real choices.


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """What the servers take and give."""

    model: Architecture
    prompt_tokens: int
    total_tokens: int
    routes: bool

    def check(self, request: Request, sampling: Sampling) -> None:
        """An id outside the vocabulary kills the server, and too long a request is cut short without a word."""
        ids = request.prompt_ids
        new = sampling.max_new_tokens
        vocabulary = self.model.vocab_size
        if not len(ids) or ids.min() < 0 or max([int(ids.max()), *sampling.stop_token_ids]) >= vocabulary:
            raise EngineError(f"a prompt is empty, or a token id is outside the vocabulary of {vocabulary}")
        if len(ids) + len(request.so_far) > self.prompt_tokens or len(ids) + new > self.total_tokens:
            raise EngineError(
                f"{len(ids)} prompt tokens and {new} new ones are more than the {self.total_tokens} that SGLang takes. "
                "Lower max_new_tokens, or raise the server's context_length, max_total_tokens or mem_fraction_static"
            )


def request_body(request: Request, sampling: Sampling) -> dict[str, Any]:
    parameters = {
        "max_new_tokens": sampling.max_new_tokens - len(request.so_far),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "stop_token_ids": sorted(sampling.stop_token_ids),
        "ignore_eos": not sampling.stop_token_ids,
        "sampling_seed": request.seed >> 1,  # Signed. It counts only under deterministic inference.
    }
    body = {"input_ids": request.prefix.tolist(), "sampling_params": parameters, "return_logprob": True}
    routes = {"return_routed_experts": True, "routed_experts_start_len": request.first_unrouted}
    return body | routes if sampling.routes else body


@dataclass(frozen=True)
class ParsedReply:
    """A reply, as arrays."""

    reason: dict[str, Any]
    version: str | None
    ids: Ids
    logprobs: Floats
    has_routes: bool
    routes: AnyRoutes | None
    """If they are valid."""


@dataclass(frozen=True)
class ReplyParser:
    sampling: Sampling
    terms: ServerLimits
    version: str
    """The weights that replies must come from."""

    def digest(self, reply: Any, request: Request) -> ParsedReply:
        info = reply["meta_info"]
        tokens = info.get("output_token_logprobs") or []
        encoded = info.get("routed_experts")
        logprobs = np.array([token[0] for token in tokens], np.float32)  # A null becomes NaN.
        ids = np.array([token[1] for token in tokens], np.int32)
        routes = self._routes(encoded, len(request.prefix) + len(ids) - 1 - request.first_unrouted) if tokens else None
        return ParsedReply(info["finish_reason"], info.get("weight_version"), ids, logprobs, bool(encoded), routes)

    def read(self, reply: ParsedReply, request: Request, url: str, pausing: bool) -> Completion:
        reason = reply.reason
        ids = reply.ids
        culprit = f"SGLang at {url}"
        aborted = reason["type"] == "abort"
        # A request that was waiting for room in the cache has lost its routes. Its tokens are sampled again.
        if aborted and pausing and (not len(ids) or (self.sampling.routes and not reply.has_routes)):
            return NO_TOKENS
        if (aborted and not pausing) or not len(ids):
            raise ServerLostError(f"{culprit} gave up on a request: {reason.get('message') or reason}", url)
        if reply.version != self.version:
            cause = "It restarted, or something else updated it"
            raise ServerLostError(f"{culprit} no longer has this run's weights. {cause}", url)
        if reason.get("matched") == "NaN happened" or not np.isfinite(reply.logprobs).all():
            raise NotFiniteError
        ending = self.sampling.ending(int(ids[-1]), len(request.so_far) + len(ids))
        if aborted and ending is None and len(request.prefix) + len(ids) > self.terms.prompt_tokens:
            return NO_TOKENS  # SGLang generates a few tokens past the longest prompt that it takes.
        return Completion(ids, reply.logprobs, ending, reply.routes)

    def _routes(self, encoded: str | None, rows: int) -> Routes | None:
        """Some of SGLang's fused MoE kernels record nothing, which reads as zeros."""
        if not encoded or not (experts := self.terms.model.experts):
            return None
        flat = np.frombuffer(base64.b64decode(encoded), "<i4")
        layers = self.terms.model.layers
        if flat.size != rows * layers * experts.top_k or (flat.size >= _TOO_MANY_ZEROS and not flat.any()):
            return None
        routes = flat.reshape(rows, layers, experts.top_k)[:, sorted(experts.layers)]
        return routes.astype(route_dtype(experts)) if are_valid_routes(routes, experts) else None


type ReplyReader = Callable[[Client, Server, Request, ReplyParser], Awaitable[ParsedReply]]
"""Does as `ask` does, perhaps in another process."""


async def ask(client: Client, server: Server, request: Request, reader: ReplyParser) -> ParsedReply:
    return reader.digest(await client.send(server, "/generate", request_body(request, reader.sampling)), request)
