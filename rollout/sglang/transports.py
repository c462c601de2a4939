"""The transports by which weights reach SGLang servers, as the driver runs them."""

import asyncio
import shutil
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, product
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import torch

from moe.errors import EngineError
from moe.folder import ModelFolder
from moe.weights import WeightStreamCheck
from moe.writer import drafted, write_description, write_tensors
from rollout.addresses import is_loopback
from rollout.sglang.client import Client, Server
from rollout.sglang.destinations import BroadcastSet, beside_servers, broadcast_sets
from rollout.sglang.senders import Audience, BucketMetadata, DiskSender, GroupSender, SharedMemorySender
from rollout.weight_source import Destination, RankWeights, TensorMetadata, WeightSource

_DISK_BYTES = 64 << 30
_LEAVING_SECONDS = 10

type _Requests = list[list[dict[str, Any]]]
"""The bodies of a set's requests: for each of its broadcasts, one for each of its servers."""


class Transport(Protocol):
    def send(self, weights: WeightSource, stream_check: WeightStreamCheck, version: str) -> int:
        """Returns the bytes that travelled for one server."""

    def disconnect(self) -> None:
        """The next `send` starts afresh."""


class _BucketTransport(ABC):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._connected = False

    def send(self, weights: WeightSource, stream_check: WeightStreamCheck, version: str) -> int:
        assert isinstance(weights, RankWeights), "without ranks, weights travel by disk"
        try:
            if not self._connected:
                self._client.send_best_effort("/end_weight_update", {})  # A run that was killed may have left one open.
                self._connected = True
                self._connect(weights)
            self._client.on_all("/begin_weight_update", {})
            sent_bytes = self._send_rounds(weights, stream_check, version)
            self._client.on_all("/end_weight_update", {})
        except EngineError:
            # Both ends leave at once. A broadcast that cannot finish holds up gloo, and NCCL would end the process.
            leaving = self._start_leaving()
            weights.close_senders()
            wait(leaving, _LEAVING_SECONDS)
            raise
        return sent_bytes

    def disconnect(self) -> None:
        wait(self._start_leaving(), _LEAVING_SECONDS)

    def _start_leaving(self) -> list[Future[Any]]:
        """The servers may be dead or stuck, so these requests may fail."""
        self._connected = False
        return []

    def _send_rounds(self, weights: RankWeights, stream_check: WeightStreamCheck, version: str) -> int:
        common = {"load_format": "flattened_bucket", "flush_cache": False, "weight_version": version}
        sent_bytes = 0
        loading: list[Future[Any]] = []
        for number in [*range(weights.rounds()), None]:
            metadata = weights.advance_senders(number)
            _finish(loading)
            if number is not None:
                entries, nbytes = self._for_first_server(metadata)
                for entry in entries:  # Before sending: a wrong shape can kill a server.
                    stream_check.receive(entry.name, entry.shape)
                sent_bytes += nbytes
                loading = self._start_loading(metadata, common)
        weights.advance_senders(None)
        return sent_bytes

    @abstractmethod
    def _connect(self, weights: RankWeights) -> None: ...

    @abstractmethod
    def _for_first_server(self, metadata: Sequence[BucketMetadata]) -> tuple[list[TensorMetadata], int]:
        """The tensors that the first server gets in a round, and their bytes. All servers get the same."""

    @abstractmethod
    def _start_loading(self, metadata: Sequence[BucketMetadata], common: dict[str, Any]) -> list[Future[Any]]: ...


def _finish(requests: Sequence[Future[Any]]) -> None:
    """Raises a failure only once all have ended, so that a lost server breaks no other set's broadcast."""
    wait(requests)
    for request in requests:
        request.result()


class GroupTransport(_BucketTransport):
    """NCCL, or gloo on a CPU. NCCL refuses two ranks on one GPU, so the servers need devices of their own."""

    def __init__(self, client: Client, server_ranks: Sequence[int], timeout_seconds: float, deltas: bool) -> None:
        """With `deltas`, only changed values travel, and one copy of them: the link to the servers is slow."""
        super().__init__(client)
        self._deltas = deltas
        self._server_ranks = server_ranks
        self._timeout_seconds = timeout_seconds
        self._sets: list[BroadcastSet] = []
        self._memberships: list[tuple[Server, str]] = []
        """A server and a group's name, for each group that a server has been asked to join."""
        self._has_broadcast: set[int] = set()

    def _start_leaving(self) -> list[Future[Any]]:
        client = self._client
        memberships = self._memberships
        self._memberships = []
        return super()._start_leaving() + [
            client.start(client.send(server, "/destroy_weights_update_group", {"group_name": name}))
            for server, name in memberships
            if server in client.servers
        ]

    def _connect(self, weights: RankWeights) -> None:
        hosts = [str(urlsplit(server.url).hostname) for server in self._client.servers]
        locations = weights.rank_locations()
        self._sets = broadcast_sets(locations, len(hosts), most=1 if self._deltas else len(hosts))
        if any(map(is_loopback, hosts)) and len({each.node for each in locations}) > 1:
            self._sets = [BroadcastSet(range(len(hosts)), [Destination(0)])]  # No other node can reach such a server.
        audiences: dict[int, Audience] = {}
        for servers, senders in self._sets:
            host = min((hosts[number] for number in servers), key=is_loopback)
            audience = Audience(host, sum(self._server_ranks[number] for number in servers))
            audiences |= {sender.rank: audience for sender in senders}
        destinations = tuple(sender for each in self._sets for sender in each.senders)
        rendezvous = weights.open_senders(GroupSender(audiences, self._timeout_seconds, self._deltas), destinations)
        joining = []
        for servers, senders in self._sets:
            offsets = list(accumulate((self._server_ranks[number] for number in servers[:-1]), initial=1))
            requests = [[rendezvous[each.rank] | {"rank_offset": offset} for offset in offsets] for each in senders]
            joining.append(self._start_in_turn(servers, "/init_weights_update_group", requests))
            for number, sender in product(servers, senders):
                self._memberships.append((self._client.servers[number], rendezvous[sender.rank]["group_name"]))
        weights.join_senders()
        _finish(joining)
        self._has_broadcast.clear()

    def _for_first_server(self, metadata: Sequence[BucketMetadata]) -> tuple[list[TensorMetadata], int]:
        sent = [metadata[sender.rank] for sender in self._sets[0].senders if metadata[sender.rank]]
        return [entry for each in sent for entry in each.entries], sum(each.nbytes for each in sent)

    def _start_loading(self, metadata: Sequence[BucketMetadata], common: dict[str, Any]) -> list[Future[Any]]:
        loading = []
        for servers, senders in self._sets:
            ranks = [sender.rank for sender in senders if metadata[sender.rank]]
            requests = [[common | metadata[rank].access] * len(servers) for rank in ranks]
            # NCCL connects its ranks at the first broadcast, which with hundreds can take minutes. So can a slow link.
            long_timeout = self._deltas or not self._has_broadcast.issuperset(ranks)
            self._has_broadcast.update(ranks)
            loading.append(self._start_in_turn(servers, "/update_weights_from_distributed", requests, long_timeout))
        return loading

    def _start_in_turn(self, servers: range, path: str, requests: _Requests, long_timeout: bool = False) -> Future[Any]:
        """A server does one request at a time, so the servers of a set must take its groups in the same order."""
        client = self._client

        async def send_all() -> None:
            for bodies in requests:
                pairs = zip(servers, bodies, strict=True)
                await asyncio.gather(*(client.send(client.servers[n], path, body, long_timeout) for n, body in pairs))

        return client.start(send_all())


class SharedMemoryTransport(_BucketTransport):
    """For servers on the trainer's own devices."""

    def __init__(self, client: Client, ep_sizes: Sequence[int]) -> None:
        super().__init__(client)
        self._ep_sizes = ep_sizes

    def _connect(self, weights: RankWeights) -> None:
        colocated_ranks = [server.colocated_ranks for server in self._client.servers]
        destinations = beside_servers(colocated_ranks, self._ep_sizes)
        borrowers = Counter(each.rank for each in destinations)
        weights.open_senders(SharedMemorySender(borrowers, listed=colocated_ranks[0]), destinations)

    def _for_first_server(self, metadata: Sequence[BucketMetadata]) -> tuple[list[TensorMetadata], int]:
        entries = list(dict.fromkeys(entry for each in metadata for entry in each.entries))
        return entries, sum(entry.nbytes for entry in entries)

    def _start_loading(self, metadata: Sequence[BucketMetadata], common: dict[str, Any]) -> list[Future[Any]]:
        handles = [[metadata[rank].access.pop() for rank in server.colocated_ranks] for server in self._client.servers]
        bodies = [common | {"serialized_named_tensors": each} for each in handles]
        return [self._client.start_on_each("/update_weights_from_tensor", bodies)]


@dataclass
class DiskTransport:
    """Through a folder that the servers see at the same path. A large model goes through it a piece at a time."""

    client: Client
    model: ModelFolder
    dtype: torch.dtype
    folder: Path

    def send(self, weights: WeightSource, stream_check: WeightStreamCheck, version: str) -> int:
        # New paths each time, since network file systems cache what a path held.
        scratch = self.folder.absolute() / uuid.uuid4().hex
        scratch.mkdir(parents=True)
        sent_bytes = 0
        try:
            for files in _in_pieces(_write_rounds(weights, scratch)):
                for entry in (entry for file in files for entry in file.entries):
                    stream_check.receive(entry.name, entry.shape)
                sent_bytes += sum(file.nbytes for file in files)
                self._load([file.access for file in files], scratch / uuid.uuid4().hex, version)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return sent_bytes

    def disconnect(self) -> None:
        with suppress(OSError):
            self.folder.rmdir()

    def _load(self, files: Sequence[Path], target: Path, version: str) -> None:
        with drafted(target) as draft:
            write_description(draft, self.model.config, self.dtype, companions=self.model.path)
            for file in files:
                file.rename(draft / file.name)
        # Without a format, a server that started on random weights would look for none.
        body = {"model_path": str(target), "weight_version": version, "load_format": "auto"}
        self.client.on_all("/update_weights_from_disk", body)
        shutil.rmtree(target, ignore_errors=True)


def _write_rounds(weights: WeightSource, folder: Path) -> Iterator[list[BucketMetadata]]:
    """The files of each round. The ranks write them, or without ranks this process does."""
    if not isinstance(weights, RankWeights):
        for number, bucket in enumerate(weights):
            path = folder / f"bucket-{number}.safetensors"
            write_tensors(path, {name: tensor.contiguous() for name, tensor in bucket})
            entries = [TensorMetadata(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in bucket]
            yield [BucketMetadata(entries, sum(entry.nbytes for entry in entries), path)]
        return
    weights.open_senders(DiskSender(folder), None)
    for number in range(weights.rounds()):
        results = [result for result in weights.advance_senders(number) if result]
        for result in results:
            if isinstance(result, OSError):
                raise result
        yield results


def _in_pieces(rounds: Iterator[list[BucketMetadata]]) -> Iterator[list[BucketMetadata]]:
    """Files for the servers to load together. A piece ends with the round that takes it to `_DISK_BYTES`."""
    piece: list[BucketMetadata] = []
    for files in rounds:
        piece += files
        if sum(file.nbytes for file in piece) >= _DISK_BYTES:
            yield piece
            piece = []
    if piece:
        yield piece
