"""Without Ray, processes beside the driver send a rollout's requests to SGLang, and return its tokens as arrays."""

import sys
import uuid
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from megatron_rl.workers.reader_pool import ReaderLostError, ReaderPool, serve
from moe.errors import EngineError
from rollout.sglang.client import Client, Server
from rollout.sglang.replies import ParsedReply, ReplyParser, request_reply
from rollout.types import Request

type _Call = tuple[Server, Request, ReplyParser]


def under_new_id(server: Server) -> Server:
    """For a request that is sent again. The server may still be running the first, and refuses an id twice."""
    return server.with_fields(rid=uuid.uuid4().hex)


class ReplyReaders:
    """A `ReplyReader`. Its processes start as they are needed, and end when the client that calls it is closed."""

    def __init__(self, timeout_seconds: float, hang_seconds: float) -> None:
        self._pool = ReaderPool[_Call, ParsedReply](__name__, timeout_seconds, hang_seconds)
        self._places: dict[str, int] = {}
        """The reader of each server, by its URL."""

    async def __call__(self, client: Client, server: Server, request: Request, parser: ReplyParser) -> ParsedReply:
        place = self._places.setdefault(server.url, len(self._places))
        try:
            return await self._pool.ask(place, (server, request, parser))
        except ReaderLostError:  # It held nothing but requests. A second loss in a row is reported.
            return await self._pool.ask(place, (under_new_id(server), request, parser))


class _RolloutReader:
    def __init__(self, timeout_seconds: float, hang_seconds: float) -> None:
        self._client = Client([], timeout_seconds, hang_seconds)

    def start(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        return self._client.start(coroutine)

    async def read(self, call: _Call) -> ParsedReply | EngineError:
        try:
            return await request_reply(self._client, *call)
        except EngineError as error:
            return error
        except Exception as error:  # Not every library's errors can be pickled.
            return EngineError(f"a reply of SGLang at {call[0].url} cannot be read: {error!r}")


if __name__ == "__main__":
    serve(int(sys.argv[1]), _RolloutReader)
