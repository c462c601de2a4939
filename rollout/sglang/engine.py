"""The engine that a set of SGLang servers makes."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch

from moe.errors import EngineError, InputError
from moe.folder import ModelFolder
from moe.weights import WeightStreamCheck
from rollout.engine import NO_WEIGHTS, Engine, Generation, Meter, NeedsWeightsError, PollInterrupts, Usage
from rollout.sglang.checksums import Checksums, find_difference, randomize_weights, read_checksums
from rollout.sglang.client import Client, Server, ServerLostError
from rollout.sglang.destinations import ep_size_of
from rollout.sglang.fit import check_fit
from rollout.sglang.fp8 import Fp8Layout
from rollout.sglang.generation import SGLangGeneration
from rollout.sglang.pool import ServerPool, ServerProcesses
from rollout.sglang.replies import ReplyParser, ReplyReader, request_reply
from rollout.sglang.transports import DiskTransport, GroupTransport, SharedMemoryTransport, Transport
from rollout.types import Sampling
from rollout.weight_source import Changes, WeightSource, changes_of

_log = logging.getLogger(__name__)
_FLUSH = "/flush_cache?timeout=60"
_WEIGHTS = ("weights",)
_WORKSPACE = ("kv_cache", "cuda_graph")
_WORTH_A_PAUSE = 0.25
"""Replacements that would add this share to the live servers get their weights at once, and not at the next sync."""


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    model: ModelFolder
    dtype: torch.dtype
    transport: Literal["group", "ipc", "disk", "delta"]
    sync_folder: Path
    max_batch: int
    timeout_seconds: float
    hang_seconds: float
    collective_seconds: float
    loaded_starting_weights: bool = False
    """Whether the first server has loaded the very values that the first sync will send."""
    needs_routes: bool = False
    offload: bool = False
    """Whether the servers free their GPU memory while the trainer works."""
    reply_reader: ReplyReader = request_reply
    max_restarts: int = 0
    """How often in a row a server may be started again without then taking a weight sync."""
    replaces_servers: bool = True
    """False if no later sync will come, so that a replacement would never get weights."""
    warm_ups: Sequence[Sampling] = ()
    """A server that has just been started samples once in each of these ways."""
    fp8: Fp8Layout | None = None
    """Which tensors the servers hold in FP8, if any."""


class SGLangEngine(Engine):
    def __init__(
        self, servers: Sequence[Server], settings: EngineSettings, processes: ServerProcesses | None = None
    ) -> None:
        """Without their processes, the servers must be up already."""
        self._settings = settings
        self._has_own_servers = processes is not None
        self._client = Client(servers, settings.timeout_seconds, settings.hang_seconds)
        self._pool = ServerPool(
            self._client, processes, settings.warm_ups, settings.max_restarts, settings.replaces_servers
        )
        self._meters = [Meter() for _ in servers]
        self._generation: SGLangGeneration | None = None
        self._version: str | None = None
        self._released: set[str] = set()
        self._last_sent: str | None = None
        """The version of the last sync that was completed, once one has been verified."""
        self._frozen_version: str | None = None
        """That of the frozen tensors in that sync."""
        self._takes_changes = False
        """Whether the servers are known to keep the tensors that a sync leaves out."""
        self._sent_bytes = 0
        self._expected: Checksums | None = None
        """What the first sync must give, if a server has loaded the same values by itself."""
        try:
            if processes:
                self._pool.admit_when_started(lambda: None)
            else:
                self._require_attached()
            self._connect()
            if settings.loaded_starting_weights:
                self._expected = read_checksums(self._client)[:1]
        except BaseException:
            self._client.close()
            raise

    def restart(self, poll_interrupts: PollInterrupts) -> None:
        """With offload, the servers then sleep."""
        self._version = self._last_sent = None
        self._remove_lost_servers()
        self._generation = None
        if not self._pool.live:
            self._released.clear()
        self._pool.start_replacements()
        self._pool.admit_when_started(poll_interrupts)
        self.sleep(poll_interrupts)

    def load_weights(self, weights: WeightSource) -> int:
        """Replacements that are ready join here. If a server is lost on the way, the others get the sync again."""
        self._version = None
        self._sent_bytes = 0
        changes = changes_of(weights)
        self._pool.admit_ready()
        self._check_health()
        self._wake(_WEIGHTS)
        version = None
        while version is None:
            try:
                version = self._sync(weights, changes)
            except EngineError as error:
                self._remove_cause_of(error)
        self._pool.on_live(_FLUSH)
        self._version = self._last_sent = version
        self._frozen_version = changes.frozen_version if changes else None
        self._expected = None
        self._pool.note_sync()
        return self._sent_bytes

    def keep_starting_weights(self) -> None:
        """In place of a sync, for servers that were started on the very model that is wanted."""
        self._version = self._client.on_all("/model_info")[0]["weight_version"]

    def start(self, sampling: Sampling) -> Generation:
        if self._version is None:
            raise EngineError(NO_WEIGHTS)
        self._check_health()
        self._wake(_WORKSPACE)
        self._pool.start_replacements()
        limits = self._limits
        parser = ReplyParser(replace(sampling, routes=sampling.routes and limits.routes), limits, self._version)
        self._generation = SGLangGeneration(
            self._client,
            parser,
            self._settings.reply_reader,
            self._settings.max_batch,
            [self._meters[number] for number in self._pool.live],
            self._check_servers,
        )
        return self._generation

    def usage(self) -> Usage:
        means = Usage(*map(fmean, zip(*(meter.read() for meter in self._meters), strict=True)))
        return means._replace(lost_servers=self._pool.losses)

    def sleep(self, poll_interrupts: PollInterrupts = lambda: None) -> None:
        if not self._settings.offload:
            return
        self._version = None
        # A server that is starting holds GPU memory too, and can free it only once it is up.
        self._pool.admit_when_started(poll_interrupts)
        if tags := sorted({*_WEIGHTS, *_WORKSPACE} - self._released):
            self._check_health()
            self._pool.on_live(_FLUSH)  # Waits until the servers are idle. Releasing a busy one kills it.
            self._pool.on_live("/release_memory_occupation", {"tags": tags})
            self._released.update(tags)

    def close(self) -> None:
        self._transport.disconnect()
        self._client.close()

    def _wake(self, wanted: Sequence[str]) -> None:
        """The weights wake before a sync. The cache wakes later, once the trainer has left the GPU."""
        if tags := [tag for tag in wanted if tag in self._released]:
            self._pool.on_live("/resume_memory_occupation", {"tags": tags})
            self._released.difference_update(tags)

    def _check_servers(self) -> None:
        """Called during a generation. With offload, the GPUs have room for a server's start only then."""
        pool = self._pool
        self._remove_lost_servers()
        pool.start_replacements()
        if self.may_pause and not pool.is_starting and len(pool.ready) >= _WORTH_A_PAUSE * len(pool.live):
            raise NeedsWeightsError(f"{len(pool.ready)} of the {len(self._meters)} SGLang servers have been replaced")

    def _check_health(self) -> None:
        """Act on what failed while nobody polled, and find a hung server before a call with a long deadline does."""
        self._remove_lost_servers()
        if self._generation:
            self._generation.raise_any_failure()
        self._pool.on_live("/server_info")

    def _remove_lost_servers(self) -> None:
        if self._generation:
            self._pool.remove(self._generation.take_losses())

    def _remove_cause_of(self, error: EngineError) -> None:
        """Remove the servers that broke off a sync, or raise its error if none is lost.

        The error may come from a sound server that was in the same broadcast as a lost one, so all are asked first.
        """
        live = len(self._pool.live)
        self._pool.on_live("/server_info")
        if len(self._pool.live) == live:
            if not isinstance(error, ServerLostError):
                raise error
            self._pool.remove([error])

    def _sync(self, weights: WeightSource, changes: Changes | None) -> str:
        """Returns the version that the live servers then have."""
        last_sent = self._last_sent
        self._last_sent = None
        if self._connected_to != (self._pool.live, self._pool.losses):
            self._transport.disconnect()
            self._connect()
        if any(served["weight_version"] != last_sent for served in self._client.on_all("/model_info")):
            # The first sync, or a server has restarted or been given other weights since the last.
            self._transport.disconnect()
            with self._naming_the_launcher():
                return self._send_and_verify(weights, changes)
        if changes and self._takes_changes and changes.frozen_version == self._frozen_version:
            return self._send(changes.weights, changes.names)
        return self._send(weights)

    def _send(self, weights: WeightSource, names: Sequence[str] | None = None) -> str:
        """Send the whole model, or the tensors of these names. Returns the version that the servers then have."""
        table = self._settings.model.table
        if names is not None:
            table = {name: table[name] for name in names}
        stream_check = WeightStreamCheck(table, self._settings.fp8.quantized if self._settings.fp8 else ())
        version = uuid.uuid4().hex
        self._sent_bytes += self._transport.send(weights, stream_check, version)
        stream_check.finish()
        return version

    def _send_and_verify(self, weights: WeightSource, changes: Changes | None) -> str:
        """SGLang reports success for tensors that it ignored. If all weights are randomized first, those stay random.

        The sync must restore what the server loaded by itself, or where that differs, what a first sync gave.
        """
        if self._expected:  # All servers have one layout, so the first speaks for them all.
            expected = self._expected * len(self._client.servers)
        else:
            randomize_weights(self._client)
            self._send(weights)
            expected = read_checksums(self._client)
        randomize_weights(self._client)
        version = self._send(weights)
        if difference := find_difference(self._client, expected):
            raise EngineError(f"after a weight sync, {difference}")
        self._takes_changes = False
        if changes and not self._sleep_discards_weights:
            return self._try_changes(weights, changes, expected)
        return version

    def _try_changes(self, weights: WeightSource, changes: Changes, expected: Checksums) -> str:
        """Send the changing tensors once more, which must leave every tensor as it is.

        For some kernels SGLang rearranges weights after each sync, even those that it has rearranged before.
        """
        version = self._send(changes.weights, changes.names)
        if difference := find_difference(self._client, expected):
            _log.warning("After a sync of only the trained tensors, %s. Each sync will send all tensors.", difference)
            return self._send(weights)
        self._takes_changes = True
        return version

    def _connect(self) -> None:
        """Check what the servers were started with, and choose how weights reach them."""
        infos = self._client.on_all("/server_info")
        settings = self._settings
        self._limits = check_fit(
            self._client, infos, settings.model, settings.transport, settings.needs_routes, settings.fp8
        )
        self._transport = self._open_transport(infos)
        self._connected_to = (list(self._pool.live), self._pool.losses)
        """A server that was lost and has come back counts as a change, since it may have other settings."""
        has_backup = all(each["enable_weights_cpu_backup"] for each in infos)
        self._sleep_discards_weights = settings.offload and not has_backup

    def _require_attached(self) -> None:
        try:
            self._client.on_all("/ready")
        except ServerLostError as error:
            raise InputError(f"rollout.urls: {error}") from None

    def _open_transport(self, infos: Sequence[dict[str, Any]]) -> Transport:
        settings = self._settings
        if settings.transport == "disk":
            return DiskTransport(self._client, settings.model, settings.dtype, settings.sync_folder)
        if settings.transport == "ipc":
            return SharedMemoryTransport(self._client, list(map(ep_size_of, infos)))
        server_ranks = [each["tp_size"] for each in infos]
        return GroupTransport(self._client, server_ranks, settings.collective_seconds, settings.transport == "delta")

    @contextmanager
    def _naming_the_launcher(self) -> Iterator[None]:
        """Only our launcher teaches a server deltas. Another refuses or ignores them, and so fails its first sync."""
        try:
            yield
        except EngineError as error:
            is_refusal = not isinstance(error, ServerLostError)
            if self._settings.transport == "delta" and not self._has_own_servers and is_refusal:
                remedy = "rollout.sync=delta needs servers that were started with `python -m rollout.sglang.launcher`"
                error.args = (f"{error}\n{remedy}",)
            raise
