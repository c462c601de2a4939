"""One response on its way, through as many HTTP requests and servers as it takes."""

import uuid
from dataclasses import replace

import numpy as np

from rollout.engine import Meter, Usage
from rollout.sglang.client import Client, Server
from rollout.sglang.replies import ParsedReply, ReplyParser, ReplyReader
from rollout.types import NO_TOKENS, Request, Sampling


class Response:
    def __init__(self, request: Request, parser: ReplyParser, client: Client, reply_reader: ReplyReader) -> None:
        self.request = request
        self.done = NO_TOKENS
        self.request_id = ""
        """SGLang's name for the newest HTTP request."""
        self.is_interrupted = False
        """Set before the server is asked to abort, for a pause or so that another replica can go on."""
        self.lost_servers = 0
        """How many servers were lost while they ran it."""
        self._parser = replace(parser, sampling=request.sampling) if request.sampling else parser
        self._client = client
        self._reply_reader = reply_reader
        self._unrouted: ParsedReply | None = None
        """Tokens that follow `done`, and whose routes SGLang has lost."""

    @property
    def can_move(self) -> bool:
        """An abort in SGLang's queue also loses the sampling mask, which no prefill gives back."""
        return not self._parser.sampling.records_mask

    @property
    def lacks_routes(self) -> bool:
        return self._unrouted is not None

    async def generate(self, server: Server, meter: Meter) -> None:
        """Adds to `done`, until the response has ended or is interrupted."""
        # SGLang always stops at the model's own end token. After one that is not ours, or a chunk, go on from there.
        while self.done.ending is None and not self.is_interrupted:
            if self._unrouted:
                await self.recover_routes(server)
            else:
                await self._sample(server, meter)

    async def recover_routes(self, server: Server) -> None:
        """Gets any lost routes from a prefill of their tokens. The weights are still those that sampled them."""
        if not (reply := self._unrouted):
            return
        rest = self.request.extended(self.done)
        fed = Request(np.append(rest.prefix, reply.ids[:-1]), rest.seed, routes_from=rest.first_unrouted)
        parser = replace(self._parser, sampling=Sampling(1, 0.0, routes=True))
        prefill = parser.read(await self._ask(server, fed, parser), fed, server.url, self.is_interrupted)
        if len(prefill.ids):
            self._unrouted = None
            routed = replace(reply, has_routes=True, routes=prefill.routes)
            self.done = self.done.then(self._parser.read(routed, rest, server.url, pausing=True))

    async def _sample(self, server: Server, meter: Meter) -> None:
        rest = self.request.extended(self.done)
        reply = await self._ask(server, rest, self._parser.for_next_chunk(rest))
        prefix = len(rest.prompt_ids) + len(rest.so_far)
        if len(reply.ids):
            meter.add(
                Usage(
                    requests=1, retractions=reply.retractions, prefix_tokens=prefix, cached_tokens=reply.cached_tokens
                )
            )
        fits_a_prompt = prefix + len(reply.ids) <= self._parser.limits.prompt_tokens
        if self._has_lost_routes(reply) and fits_a_prompt:
            self._unrouted = reply
        else:
            self.done = self.done.then(self._parser.read(reply, rest, server.url, self.is_interrupted))

    def _has_lost_routes(self, reply: ParsedReply) -> bool:
        """When its cache is full, SGLang retracts a request to its queue. An abort there returns only the tokens."""
        sampling = self._parser.sampling
        if not (sampling.routes and len(reply.ids)) or (sampling.records_mask and not reply.sampling_mask):
            return False
        gave_up = reply.reason["type"] == "abort" and not self.is_interrupted
        return reply.retractions > 0 and reply.routes is None and not gave_up

    async def _ask(self, server: Server, request: Request, parser: ReplyParser) -> ParsedReply:
        self.request_id = uuid.uuid4().hex
        return await self._reply_reader(self._client, server.with_fields(rid=self.request_id), request, parser)
