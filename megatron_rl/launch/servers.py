"""Places SGLang servers on the job's hosts and starts them, or attaches to the user's."""

import os
import random
import secrets
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from itertools import batched, chain, cycle, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from megatron_rl.blueprint import Blueprint
from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.config.schema import Config
from megatron_rl.errors import ConfigError
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.launch.host import Site
from megatron_rl.launch.server_args import require_sglang, server_arguments
from moe.reader import WeightReader
from rollout.sglang.client import Server
from rollout.sglang.engine import Settings, SGLangEngine
from rollout.sglang.process import ServerPlan
from rollout.sglang.replies import Courier, ask
from rollout.types import Sampling


class Placement(NamedTuple):
    host: int
    gpus: tuple[str, ...]
    neighbours: tuple[int, ...]


def place_servers(rollout: RolloutConfig, sites: Sequence[Site], ranks: int) -> list[Placement]:
    """Nodes take turns, so that servers spread evenly. A server's GPUs are all on one node."""
    if not rollout.starts_servers:
        return []
    require_sglang(sites[0].gpu is not None)
    by_node = [list(_slots(rollout, sites, ranks, node)) for node in dict.fromkeys(site.address for site in sites)]
    slots = [slot for slot in chain.from_iterable(zip_longest(*by_node)) if slot]
    if sites[0].gpu is None:
        return list(islice(cycle(slots), rollout.engines))
    if len(slots) < rollout.engines:
        spare = sum(len(site.spare_gpus) for site in sites)
        supply = f"the trainer has {ranks}" if rollout.placement == "colocated" else f"the trainer leaves {spare} spare"
        raise ConfigError(
            f"{rollout.engines} {rollout.placement} engines need {rollout.tp} GPUs each, on one node. That fits "
            f"{len(slots)} times, since {supply}. Change rollout.engines, rollout.tp or the number of trainer ranks"
        )
    return slots[: rollout.engines]


def _slots(rollout: RolloutConfig, sites: Sequence[Site], ranks: int, node: str) -> Iterator[Placement]:
    hosts, tp = [host for host, site in enumerate(sites) if site.address == node], rollout.tp
    if sites[0].gpu is None:
        dedicated = len(sites) > ranks
        yield from (Placement(host, (), (host,) * tp) for host in hosts if not dedicated or host >= ranks)
    elif rollout.placement == "colocated":
        for team in batched(hosts, tp):
            if len(team) == tp:
                yield Placement(team[0], tuple(str(sites[host].gpu) for host in team), team)
    else:
        for host in hosts:
            yield from (Placement(host, gpus, ()) for gpus in batched(sites[host].spare_gpus, tp) if len(gpus) == tp)


def open_sglang(blueprint: Blueprint, workers: WorkerGroup, logs: Path, sync_folder: Path, step: int) -> SGLangEngine:
    """`step` counts those already made. Servers that we start stop when `workers` closes."""
    config, rollout = blueprint.config, blueprint.config.rollout
    settings = Settings(
        model=blueprint.model,
        dtype=blueprint.dtype,
        route=blueprint.sync_route,
        sync_folder=sync_folder,
        max_batch=rollout.max_batch,
        timeout_seconds=rollout.timeout_seconds,
        hang_seconds=rollout.hang_seconds,
        collective_seconds=config.parallel.timeout_seconds / 2,  # It must fail before the ranks that wait for it do.
        same_start=not step and rollout.starts_servers and _loads_what_is_sent(blueprint),
        needs_routes=config.router.replay == "rollout",
        courier=_courier(config),
        max_restarts=rollout.max_restarts,
        warm_ups=_warm_ups(config),
    )
    if rollout.urls:
        return SGLangEngine([Server(url, os.environ.get("SGLANG_API_KEY")) for url in rollout.urls], settings)
    blueprint.model.fetch_weights()
    fleet = _Fleet(blueprint, workers, logs, step)
    return SGLangEngine(list(fleet.start(range(rollout.engines)).values()), settings, fleet)


def _warm_ups(config: Config) -> list[Sampling]:
    """One short sample in each way that the run will sample. Its second token needs a decoding step."""
    rollout, evaluation = config.rollout, config.evaluation
    samplings = [Sampling(2, rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k)]
    if config.data.eval:
        samplings.append(Sampling(2, evaluation.temperature, top_p=evaluation.top_p, top_k=evaluation.top_k))
    return samplings


def _courier(config: Config) -> Courier:
    if config.launcher.name != "ray":
        return ask
    from megatron_rl.launch.ray_couriers import RayCouriers

    return RayCouriers(config.rollout.timeout_seconds, config.rollout.hang_seconds)


def _loads_what_is_sent(blueprint: Blueprint) -> bool:
    # SGLang normalises such a head where it arrives: on the CPU from disk, but on the GPU from a sync.
    rounds_differently = blueprint.model.architecture.norm_head and blueprint.hardware.on_gpu
    return not rounds_differently and WeightReader(blueprint.model).is_stored_as(blueprint.dtype)


class _Fleet:
    def __init__(self, blueprint: Blueprint, workers: WorkerGroup, logs: Path, step: int) -> None:
        # With equal seeds, servers that split a group would sample alike, and a restarted one would repeat its draws.
        self._seeds = random.Random(f"{blueprint.config.trainer.seed} {step}")
        self._blueprint, self._workers, self._logs = blueprint, workers, logs
        self._sites: list[Site] = workers.on_hosts("site")
        self._placements = place_servers(blueprint.config.rollout, self._sites, workers.ranks)
        # A server's endpoints replace its weights, so only this run may call them.
        api_key = secrets.token_urlsafe(24)
        gpu_gib = min(workers.on_ranks("gpu_gib")) if blueprint.engine_shares_gpus else None
        self._arguments = server_arguments(blueprint, gpu_gib).with_fixed(api_key=api_key)
        self._api_key = api_key

    def failures(self) -> dict[int, Exception]:
        return dict(ChainMap(*self._workers.on_hosts("server_failures")))

    def start(self, numbers: Collection[int]) -> dict[int, Server]:
        plans: list[dict[int, ServerPlan]] = [{} for _ in self._sites]
        for number in numbers:
            plans[self._placements[number].host][number] = self._plan(number)
        urls = ChainMap(*self._workers.call("start_servers", [(each,) for each in plans]))
        return {number: Server(urls[number], self._api_key, self._placements[number].neighbours) for number in numbers}

    def _plan(self, number: int) -> ServerPlan:
        blueprint, placement = self._blueprint, self._placements[number]
        site, rollout = self._sites[placement.host], blueprint.config.rollout
        on_its_node = sum(self._sites[each.host].address == site.address for each in self._placements)
        return ServerPlan(
            name=f"engine {number}",
            host=site.address,
            gpus=placement.gpus,
            threads=max(1, site.cores // (on_its_node * rollout.tp)),
            log=self._logs / f"engine-{number}.log",
            arguments=self._arguments.with_fixed(random_seed=self._seeds.randrange(2**31)),
        )
