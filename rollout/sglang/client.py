"""HTTP calls to SGLang servers, on an event loop in a thread of its own."""

import asyncio
import contextlib
import json
import resource
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from moe.errors import EngineError
from rollout.background import BackgroundLoop

_CONNECT_SECONDS = 30
_TIDY_SECONDS = 10
_QUICK_PATHS = (
    *("/ready", "/server_info", "/model_info", "/abort_request"),
    *("/begin_weight_update", "/update_weights_from_distributed", "/update_weights_from_tensor"),
)


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None = field(default=None, repr=False)
    neighbours: tuple[int, ...] = ()
    """For a colocated server, the trainer rank that shares a device with each of its own ranks."""


class ServerLostError(EngineError):
    """A server has died, hangs or has lost its weights. Another in its place would do."""

    def __init__(self, message: str, url: str = "") -> None:
        super().__init__(message)
        self.url = url


class UnreachableError(ServerLostError):
    """A server dropped or refused the connection."""


class Client:
    def __init__(self, servers: Sequence[Server], timeout_seconds: float, hang_seconds: float) -> None:
        self.servers = list(servers)
        self.hang_seconds = hang_seconds
        self._timeout_seconds = timeout_seconds
        _allow_many_sockets()
        self._loop = BackgroundLoop("sglang-client")
        self._session = self.start(self._open_session()).result()

    def start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._loop.start(work)

    def start_on_each(
        self, path: str, bodies: Iterable[dict[str, Any] | None], patient: bool = False
    ) -> Future[list[Any]]:
        """One request for each server. The first failure is raised at once."""

        async def send_all() -> list[Any]:
            pairs = zip(self.servers, bodies, strict=True)
            return await asyncio.gather(*(self.send(server, path, body, patient) for server, body in pairs))

        return self.start(send_all())

    def on_all(self, path: str, body: dict[str, Any] | None = None) -> list[Any]:
        return self.start_on_each(path, [body] * len(self.servers)).result()

    def silent(self, servers: Iterable[int]) -> set[int]:
        """Those of these servers that do not answer."""
        probes = {number: self.start(self.send(self.servers[number], "/server_info")) for number in servers}
        return {number for number, probe in probes.items() if probe.exception()}

    def tidy(self, path: str, body: dict[str, Any]) -> None:
        """A request whose failure does not matter, to servers that may be dead or stuck."""
        wait([self.start(self.send(server, path, body)) for server in self.servers], _TIDY_SECONDS)

    async def send(self, server: Server, path: str, body: dict[str, Any] | None = None, patient: bool = False) -> Any:
        """A POST, or a GET if there is no body. A `patient` one has the long deadline, whatever its path."""
        method = "GET" if body is None else "POST"
        culprit = f"SGLang at {server.url}"
        headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
        quick = path in _QUICK_PATHS and not patient and self.hang_seconds < self._timeout_seconds
        key, seconds = ("hang_seconds", self.hang_seconds) if quick else ("timeout_seconds", self._timeout_seconds)
        timeout = aiohttp.ClientTimeout(seconds, sock_connect=_CONNECT_SECONDS)
        url = server.url
        try:
            async with self._session.request(
                method, url + path, json=body, headers=headers, timeout=timeout
            ) as response:
                reply = _parse(await response.read())
        except aiohttp.ClientError as error:
            raise UnreachableError(f"{culprit} did not answer {path}: {error}", url) from None
        except TimeoutError:
            raise ServerLostError(f"{culprit} did not answer {path} within rollout.{key}={seconds:g}", url) from None
        if response.status == 503:
            raise UnreachableError(f"{culprit} is not ready for {path}: {_reason(reply)}", url)
        if response.status != 200:
            raise EngineError(f"{culprit} refused {path} with status {response.status}: {_reason(reply)}")
        return reply

    def close(self) -> None:
        self._loop.close(self._session.close())

    async def _open_session(self) -> aiohttp.ClientSession:
        # The server closes idle connections, and a request sent on one just then would fail.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(connector=connector)


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return content.decode(errors="replace")


def _reason(reply: Any) -> str:
    """SGLang nests its message in several ways."""
    while isinstance(reply, dict) and (inner := reply.get("error") or reply.get("message") or reply.get("detail")):
        reply = inner
    return str(reply).strip()[:500]


def _allow_many_sockets() -> None:
    """Each sample in flight holds one, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
