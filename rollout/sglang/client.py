"""An HTTP client for SGLang servers. Its requests run on an event loop in a background thread."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, Self

import aiohttp

from moe.errors import EngineError
from rollout.addresses import allow_many_connections
from rollout.background import BackgroundLoop
from rollout.engine import NeedsWeightsError

_CONNECT_SECONDS = 30
_BEST_EFFORT_SECONDS = 10
_QUICK_PATHS = (
    "/ready",
    "/server_info",
    "/model_info",
    "/abort_request",
    "/begin_weight_update",
    "/update_weights_from_distributed",
    "/update_weights_from_tensor",
)
"""A healthy server answers these quickly, so their deadline is `rollout.hang_seconds`."""


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None = field(default=None, repr=False)
    colocated_ranks: tuple[int, ...] = ()
    """For each rank of a colocated server, the trainer rank that uses the same GPU."""
    replicas: int = 1
    """The number of its attention replicas, each of which has its own KV cache and queue."""
    request_fields: dict[str, Any] = field(default_factory=dict, compare=False)
    """Added to each /generate request, to name it or to choose its replica."""

    def with_fields(self, **fields: Any) -> Self:
        return replace(self, request_fields=self.request_fields | fields)

    def replica(self, number: int) -> Self:
        """This server, with its requests sent to one replica."""
        return self.with_fields(routed_dp_rank=number) if self.replicas > 1 else self


class ServerLostError(NeedsWeightsError):
    """A server has died, hung or lost its weights. The run can go on with a replacement."""

    def __init__(self, message: str, url: str = "") -> None:
        super().__init__(message)
        self.url = url


class UnreachableError(ServerLostError):
    """A server dropped or refused the connection."""


class Client:
    def __init__(self, servers: Sequence[Server], timeout_seconds: float, hang_seconds: float) -> None:
        self.servers = list(servers)
        self.hang_seconds = hang_seconds
        self.timeout_seconds = timeout_seconds
        allow_many_connections()
        self._loop = BackgroundLoop("sglang-client")
        self.start = self._loop.start
        self._session = self.start(self._open_session()).result()

    def start_on_each(
        self, path: str, bodies: Iterable[dict[str, Any] | None], long_timeout: bool = False
    ) -> Future[list[Any]]:
        """Sends each server its own request body.

        A failure waits for all the requests to end, since the others may still be reading what the caller would free.
        """

        async def send_all() -> list[Any]:
            replies = await self._send_each(path, bodies, long_timeout)
            for reply in replies:
                if isinstance(reply, BaseException):
                    raise reply
            return replies

        return self.start(send_all())

    def on_all(self, path: str, body: dict[str, Any] | None = None) -> list[Any]:
        """Sends all servers the same request, and waits for their replies."""
        return self.start_on_each(path, [body] * len(self.servers)).result()

    def failures_on_all(self, path: str, body: dict[str, Any] | None = None) -> list[BaseException]:
        """Like `on_all`, but returns the errors of the requests that failed, and raises none."""
        replies = self.start(self._send_each(path, [body] * len(self.servers))).result()
        return [reply for reply in replies if isinstance(reply, BaseException)]

    def send_best_effort(self, path: str, body: dict[str, Any]) -> None:
        """Sends all servers a request whose failure is ignored, and waits only briefly. They may be dead or stuck."""
        wait([self.start(self.send(server, path, body)) for server in self.servers], _BEST_EFFORT_SECONDS)

    async def send(
        self, server: Server, path: str, body: dict[str, Any] | None = None, long_timeout: bool = False
    ) -> Any:
        """Sends a POST, or a GET if there is no body.

        With `long_timeout`, even a quick path gets `rollout.timeout_seconds`.
        """
        method = "GET" if body is None else "POST"
        if body and path == "/generate":
            body = body | server.request_fields
        url = server.url
        who = f"SGLang at {url}"
        headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
        if path in _QUICK_PATHS and not long_timeout and self.hang_seconds < self.timeout_seconds:
            key = "hang_seconds"
            seconds = self.hang_seconds
        else:
            key = "timeout_seconds"
            seconds = self.timeout_seconds
        timeout = aiohttp.ClientTimeout(seconds, sock_connect=_CONNECT_SECONDS)
        try:
            async with self._session.request(
                method, url + path, json=body, headers=headers, timeout=timeout
            ) as response:
                reply = _parse_reply(await response.read())
        except aiohttp.ClientError as error:
            raise UnreachableError(f"{who} did not answer {path}: {error}", url) from None
        except TimeoutError:
            raise ServerLostError(f"{who} did not answer {path} within rollout.{key}={seconds:g}", url) from None
        if response.status == 503:
            raise UnreachableError(f"{who} is not ready for {path}: {_error_message(reply)}", url)
        if response.status != 200:
            raise EngineError(f"{who} refused {path} with status {response.status}: {_error_message(reply)}")
        return reply

    def close(self) -> None:
        self._loop.close(self._session.close())

    async def _send_each(
        self, path: str, bodies: Iterable[dict[str, Any] | None], long_timeout: bool = False
    ) -> list[Any]:
        """Each server's reply or error, once all the requests have ended."""
        pairs = zip(self.servers, bodies, strict=True)
        requests = [self.send(server, path, body, long_timeout) for server, body in pairs]
        return await asyncio.gather(*requests, return_exceptions=True)

    async def _open_session(self) -> aiohttp.ClientSession:
        # Connections are not reused: the server closes idle ones, and a request sent just then would fail.
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))


def _parse_reply(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return content.decode(errors="replace")


def _error_message(reply: Any) -> str:
    """The message in an error reply. SGLang nests it in several ways."""
    while isinstance(reply, dict) and (inner := reply.get("error") or reply.get("message") or reply.get("detail")):
        reply = inner
    return str(reply).strip()[:500]
