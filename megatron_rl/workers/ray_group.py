"""Ranks and server hosts as Ray actors in one placement group. The driver is a process of its own."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron_rl.config import Config
from megatron_rl.utils.errors import ConfigError, RankLostError, TrainingError
from megatron_rl.utils.lifetime import end_with_parent
from megatron_rl.utils.signals import held_back_sigterm, ignore_slurms_warning
from megatron_rl.workers.group import WorkerGroup, lost_peer
from megatron_rl.workers.host import Host, use_interface_of
from megatron_rl.workers.ray_cluster import disconnect_from_ray
from megatron_rl.workers.ray_nodes import server_ranks_per_node
from megatron_rl.workers.worker import RankPlacement, Worker
from moe.errors import EngineError, InputError
from rollout.addresses import LOOPBACK, free_port, url_of

# Ranks mostly wait for their GPU or for each other. At a quarter core each, a laptop can try an 8-rank layout.
_CORES_PER_RANK = 0.25
_PLACEMENT_SECONDS = 30
_CLOSE_SECONDS = 20
_DEATH_CHECK_SECONDS = 5

type _Role = tuple[str, tuple[str, ...], RankPlacement | None]
"""A member's address, the GPUs that it sees, and its placement if it is a rank."""


class DeviceLocation(NamedTuple):
    address: str
    gpus: tuple[str, ...]

    def order(self) -> tuple[Any, ...]:
        return self.address, [gpu.zfill(8) for gpu in self.gpus]


class Bundle(NamedTuple):
    """A bundle of the placement group: devices that must be on one node."""

    devices: int
    for_ranks: bool


def plan_bundles(config: Config, part_size: int | None = None) -> list[Bundle]:
    """`part_size` is the number of an engine's devices on one node. By default they all are."""
    rollout = config.rollout
    ranks = config.launcher.workers
    size = part_size or rollout.tp
    parts = rollout.engines * rollout.tp // size if rollout.starts_servers else 0
    if rollout.placement == "disaggregated":
        return [Bundle(1, True)] * ranks + [Bundle(size, False)] * parts
    teams = min(parts, ranks // size)  # The ranks under one part of an engine must share a node.
    return [Bundle(size, True)] * teams + [Bundle(1, True)] * (ranks - teams * size)


class _Limit(NamedTuple):
    seconds: float
    key: str


class _AsBytes:
    """Arrives as a CPU tensor. A pickled tensor would bring its whole storage, and make the driver import Megatron."""

    def __init__(self, tensor: Tensor) -> None:
        self._parts = tensor.flatten().view(torch.uint8).to("cpu", copy=True).numpy(), tensor.dtype, tuple(tensor.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, self._parts


def _from_bytes(raw: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.tensor(raw).view(dtype).view(shape)


class _Member:
    """The Ray actor around a rank or a server host. It learns which it is once all have reported where they landed."""

    def __init__(self) -> None:
        ignore_slurms_warning()
        end_with_parent()  # A frozen rank would not notice that its raylet has gone, and would keep its GPU.
        self._host: Host | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="megatron-rl-")

    def locate(self, on_gpu: bool) -> DeviceLocation:
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if on_gpu else []
        return DeviceLocation(ray.util.get_node_ip_address(), tuple(gpus))

    def init_method(self, address: str) -> str:
        if address == LOOPBACK:
            return f"file://{self._scratch.name}/ranks"
        return url_of(address, free_port(address), "tcp")

    def take_role(self, config: Config, address: str, gpus: Sequence[str], placement: RankPlacement | None) -> None:
        # As under torchrun, a rank sees all its node's ranks' GPUs: NCCL needs that to use the links between them.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if placement is None:
            use_interface_of(address)
        self._host = Worker(config, placement) if placement else Host(address)

    def execute(self, method: str, arguments: tuple[Any, ...]) -> Any:
        assert self._host is not None
        return tree_map_only(Tensor, _AsBytes, self._host.execute(method, arguments))

    def stop_signal(self) -> int | None:
        return held_back_sigterm()

    def close(self) -> None:
        if self._host:
            self._host.close()
        self._scratch.cleanup()


class RayGroup(WorkerGroup):
    def __init__(self, config: Config) -> None:
        """Ray must be connected. Closing the group disconnects it."""
        self.ranks = config.launcher.workers
        self._members = list[Any]()
        self._placement: PlacementGroup | None = None
        self._limit = _Limit(config.trainer.timeout_seconds, "trainer.timeout_seconds")
        self._poll_limit = min(self._limit, _Limit(config.parallel.timeout_seconds, "parallel.timeout_seconds"))
        try:
            with self._unusable_on_failure():
                self._start(config)
        except BaseException:
            self.close()
            raise
        self.hosts = len(self._members)

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        with self._unusable_on_failure():
            pairs = zip(self._members, arguments, strict=False)
            return self._results([member.execute.remote(method, each) for member, each in pairs])

    def stop_signals(self) -> list[int | None]:
        """The driver asks all through a rollout, and ranks answer at once. So this also finds a hung one early."""
        with self._unusable_on_failure():
            return self._results([member.stop_signal.remote() for member in self._members], self._poll_limit)

    def close(self) -> None:
        if self.is_usable:
            closing = [member.close.remote() for member in self._members]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        if self._placement:
            with suppress(ray.exceptions.RayError):
                remove_placement_group(self._placement)  # Kills the actors, and their servers follow.
        disconnect_from_ray()

    def _start(self, config: Config) -> None:
        part_size = server_ranks_per_node(config.rollout)
        bundles = plan_bundles(config, part_size)
        on_gpu = "GPU" in ray.cluster_resources()
        # Without GPUs all bundles would fit on one node, even those of an engine that is to span several.
        strategy = "SPREAD" if part_size < config.rollout.tp and not on_gpu else "PACK"
        self._placement = placement_group([_resources(bundle.devices, on_gpu) for bundle in bundles], strategy)
        _wait_for(self._placement, config, on_gpu)
        # One actor for each rank, and one for each engine that has devices of its own.
        sizes = [[1] * bundle.devices if bundle.for_ranks else [bundle.devices] for bundle in bundles]
        self._members = [self._start_member(index, size, on_gpu) for index, each in enumerate(sizes) for size in each]
        places = self._results([member.locate.remote(on_gpu) for member in self._members])
        order = sorted(range(len(places)), key=lambda index: (index >= self.ranks, places[index].order()))
        self._members = [self._members[index] for index in order]
        places = [places[index] for index in order]
        if len({place.address for place in places}) == 1 and ray.util.get_node_ip_address() == places[0].address:
            places = [place._replace(address=LOOPBACK) for place in places]
        [rendezvous] = self._results([self._members[0].init_method.remote(places[0].address)])
        roles = zip(self._members, assign_roles(places, self.ranks, rendezvous), strict=True)
        self._results([member.take_role.remote(config, *role) for member, role in roles])

    def _start_member(self, bundle: int, devices: int, on_gpu: bool) -> Any:
        assert self._placement is not None
        options = {"num_cpus": devices * _CORES_PER_RANK, "num_gpus": devices if on_gpu else 0}
        strategy = PlacementGroupSchedulingStrategy(self._placement, bundle)
        return ray.remote(_Member).options(**options, scheduling_strategy=strategy).remote()

    def _results(self, calls: list[Any], limit: _Limit | None = None) -> list[Any]:
        """Looks at results as they come: when one rank fails, the rest may wait for it in a collective."""
        results = {}
        waiting = calls
        seconds, key = limit or self._limit
        deadline = time.monotonic() + seconds
        while waiting:
            ready, waiting = ray.wait(waiting, timeout=max(0.0, deadline - time.monotonic()))
            number = calls.index((ready or waiting)[0])
            if not ready:
                raise RankLostError(f"{self._name(number)} did not answer within {key}={seconds:g}")
            try:
                results[number] = ray.get(ready[0])
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, InputError | EngineError | TrainingError):
                    raise error.cause from None
                if reason := lost_peer(error.cause):
                    self._raise_any_death()
                    raise RankLostError(f"{self._name(number)} lost another rank: {reason}") from None
                raise
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                raise self._death(number, error) from None
        return [results[number] for number in range(len(calls))]

    def _raise_any_death(self) -> None:
        """A dead rank's peers may fail before Ray has noticed the death."""
        calls = [member.locate.remote(False) for member in self._members]
        for call in ray.wait(calls, num_returns=len(calls), timeout=_DEATH_CHECK_SECONDS)[0]:
            try:
                ray.get(call)
            except ray.exceptions.RayActorError as error:
                raise self._death(calls.index(call), error) from None

    def _death(self, number: int, error: Exception) -> RankLostError:
        return RankLostError(f"{self._name(number)} died. Ray says: {str(error).strip().splitlines()[-1]}")

    def _name(self, number: int) -> str:
        return f"rank {number}" if number < self.ranks else f"engine host {number - self.ranks}"


def assign_roles(places: Sequence[DeviceLocation], ranks: int, rendezvous: str) -> list[_Role]:
    roles: list[_Role] = []
    ranks_by_node: Counter[str] = Counter()
    for rank, (address, _) in enumerate(places[:ranks]):
        node = [place for place in places[:ranks] if place.address == address]
        placement = RankPlacement(
            rank=rank,
            ranks=ranks,
            init_method=rendezvous,
            address=address,
            local_rank=ranks_by_node[address],
            local_ranks=len(node),
        )
        roles.append((address, tuple(gpu for place in node for gpu in place.gpus), placement))
        ranks_by_node[address] += 1
    return [*roles, *((address, gpus, None) for address, gpus in places[ranks:])]


def _resources(devices: int, on_gpu: bool) -> dict[str, float]:
    return {"CPU": devices * _CORES_PER_RANK} | ({"GPU": devices} if on_gpu else {})


def _wait_for(placement: PlacementGroup, config: Config, on_gpu: bool) -> None:
    needed = sum(map(Counter, placement.bundle_specs), Counter[str]())
    total = ray.cluster_resources()
    fits = all(total.get(name, 0) >= amount for name, amount in needed.items())
    if fits and placement.wait(_PLACEMENT_SECONDS):
        return
    free = ray.available_resources()
    figures = [
        f"{amount:g} {name}s, of {total.get(name, 0):g} in the cluster and {free.get(name, 0):g} free"
        for name, amount in needed.items()
    ]
    engines = sum(not bundle.for_ranks for bundle in plan_bundles(config))
    message = f"the Ray cluster has no room for launcher.workers={config.launcher.workers}"
    if engines:
        message += f" and {engines} disaggregated engines"
    message += f": the job needs {'; and '.join(figures)}"
    if on_gpu and config.rollout.tp > 1:
        message += (
            f", in sets of {server_ranks_per_node(config.rollout)} on one node for rollout.tp={config.rollout.tp}"
        )
    raise ConfigError(message)
