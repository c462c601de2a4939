"""The engine that a set of SGLang servers makes."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch

from moe.errors import EngineError, InputError, first_few
from moe.folder import ModelFolder
from moe.weights import Checklist
from rollout.engine import NO_WEIGHTS, Engine, Generation, Meter, Usage
from rollout.sglang.client import Client, Server, UnreachableError
from rollout.sglang.generation import SGLangGeneration
from rollout.sglang.replies import Reader, Terms
from rollout.sglang.sync import DiskRoute, GroupRoute, Route, SharedMemoryRoute
from rollout.types import Sampling, WeightSource

_POLL_SECONDS = 0.25
_DEATH_SECONDS = 8.0
_FLUSH = "/flush_cache?timeout=60"
_WEIGHTS, _WORKSPACE = ("weights",), ("kv_cache", "cuda_graph")

type _Checksums = list[list[dict[str, str]]]
"""For each server and each of its ranks, by the server's own name for the tensor."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelFolder
    dtype: torch.dtype
    route: Literal["group", "ipc", "disk"]
    sync_folder: Path
    max_batch: int
    timeout_seconds: float
    collective_seconds: float
    same_start: bool = False
    """Whether the servers have loaded the very values that the first sync will send."""
    needs_routes: bool = False


class SGLangEngine(Engine):
    def __init__(
        self, servers: Sequence[Server], settings: Settings, check_processes: Callable[[], None] | None = None
    ) -> None:
        """`check_processes` raises the reason if a server has died. Without it the servers must be up already."""
        self._settings, self._check_processes = settings, check_processes
        self._client = Client(servers, settings.timeout_seconds)
        self._meters = [Meter() for _ in servers]
        self._version: str | None = None
        self._released: set[str] = set()
        self._last_sent: str | None = None
        """The version of the last whole sync, once one has been verified."""
        try:
            self._wait_until_ready()
            facts = self._client.on_all("/server_info")
            self._terms = self._check_fit(facts)
            self._route = self._open_route([each["tp_size"] for each in facts])
            self._expected = self._checksums() if settings.same_start else None
        except BaseException:
            self._client.close()
            raise

    def load_weights(self, weights: WeightSource) -> None:
        self._version = None
        with self._naming_the_cause():
            self._resume(_WEIGHTS)
            last_sent, self._last_sent = self._last_sent, None
            if all(served["weight_version"] == last_sent for served in self._client.on_all("/model_info")):
                version = self._send(weights)
            else:  # The first sync, or a server has restarted or been given other weights since the last.
                self._route.disconnect()
                version = self._send_and_verify(weights)
            self._client.on_all(_FLUSH)
        self._version = self._last_sent = version

    def start(self, sampling: Sampling) -> Generation:
        if self._version is None:
            raise EngineError(NO_WEIGHTS)
        with self._naming_the_cause():
            self._resume(_WORKSPACE)
        terms, limit = self._terms, self._settings.max_batch
        reader = Reader(replace(sampling, routes=sampling.routes and terms.routes), terms.model, self._version)
        return SGLangGeneration(self._client, terms, reader, limit, self._meters, self._naming_the_cause)

    def usage(self) -> Usage:
        return Usage(*map(fmean, zip(*(meter.read() for meter in self._meters), strict=True)))

    def release_memory(self) -> None:
        """Give the devices to the trainer. The weights are lost, until the next `load_weights`."""
        self._version = None
        if tags := sorted({*_WEIGHTS, *_WORKSPACE} - self._released):
            with self._naming_the_cause():
                self._client.on_all(_FLUSH)  # Waits until the servers are idle. Releasing a busy one kills it.
                self._client.on_all("/release_memory_occupation", {"tags": tags})
            self._released.update(tags)

    def close(self) -> None:
        self._route.disconnect()
        self._client.close()

    def _resume(self, wanted: Sequence[str]) -> None:
        if tags := [tag for tag in wanted if tag in self._released]:
            self._client.on_all("/resume_memory_occupation", {"tags": tags})
            self._released.difference_update(tags)

    def _send(self, weights: WeightSource) -> str:
        checklist, version = Checklist(self._settings.model.table), uuid.uuid4().hex
        self._route.send(weights, checklist, version)
        checklist.finish()
        return version

    def _send_and_verify(self, weights: WeightSource) -> str:
        """SGLang reports success for tensors that it ignored. After a scramble, those stay random.

        The sync must restore what the server loaded by itself, or where that differs, what a first sync gave.
        """
        if self._expected is None:
            self._scramble()
            self._send(weights)
        expected, self._expected = self._expected or self._checksums(), None
        self._scramble()
        version = self._send(weights)
        for server, before, after in zip(self._client.servers, expected, self._checksums(), strict=True):
            changes = (old.items() ^ new.items() for old, new in zip(before, after, strict=True))
            if wrong := sorted({name for rank in changes for name, _ in rank}):
                raise EngineError(f"after a weight sync, SGLang at {server.url} has a wrong {first_few(wrong)}")
        return version

    def _scramble(self) -> None:
        self._client.on_all("/weights_checker", {"action": "reset_tensors"})

    def _checksums(self) -> _Checksums:
        replies = self._client.on_all("/weights_checker", {"action": "checksum"})
        return [[rank["checksums"] for rank in reply["ranks"]] for reply in replies]

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._settings.timeout_seconds
        while True:
            try:
                self._client.on_all("/ready")
                return
            except UnreachableError as error:
                if self._check_processes is None:
                    raise InputError(f"rollout.urls: {error}") from None
                self._check_processes()
                if time.monotonic() > deadline:
                    limit = f"rollout.timeout_seconds={self._settings.timeout_seconds:g}"
                    raise EngineError(f"a server did not start within {limit}: {error}") from None
            time.sleep(_POLL_SECONDS)

    def _check_fit(self, facts: Sequence[dict[str, Any]]) -> Terms:
        model = self._settings.model
        for server, each, served in zip(self._client.servers, facts, self._client.on_all("/model_info"), strict=True):
            if served["architectures"] != model.config["architectures"]:
                raise InputError(f"{server.url} serves {served['model_path']}, which is not shaped like {model.source}")
            if self._settings.route != "disk" and each["dp_size"] * each["pp_size"] > 1:
                raise InputError(f"{server.url} has data or pipeline parallelism, which needs rollout.sync=disk")
            if self._settings.needs_routes and not each["enable_return_routed_experts"]:
                raise InputError(f"router.replay=rollout needs {server.url} to run with --enable-return-routed-experts")
        # SGLang takes prompts below this length, and stops generating 4 tokens past it.
        bound = min(each["max_req_input_len"] for each in facts)
        routes = all(each["enable_return_routed_experts"] for each in facts)
        return Terms(model=model.architecture, prompt_tokens=bound - 1, total_tokens=bound + 4, routes=routes)

    def _open_route(self, server_ranks: Sequence[int]) -> Route:
        settings = self._settings
        if settings.route == "disk":
            return DiskRoute(self._client, settings.model, settings.dtype, settings.sync_folder)
        if settings.route == "ipc":
            return SharedMemoryRoute(self._client)
        return GroupRoute(self._client, server_ranks, settings.collective_seconds)

    @contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        """A dying server drops its connections a little before it exits. Its log says more than they do."""
        try:
            yield
        except UnreachableError:
            deadline = time.monotonic() + _DEATH_SECONDS
            while self._check_processes and time.monotonic() < deadline:
                self._check_processes()
                time.sleep(_POLL_SECONDS)
            raise
